import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from rowloom.codegen import model_source
from rowloom.codegen.huggingface.gguf_choice import choose_gguf
from rowloom.codegen.model_source import resolve_model
from rowloom.runtime.errors import RowloomError

SHARDS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "m-BF16.gguf",
    "model.f16.gguf",
    "m-Q4_0_4_4.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    *reversed(SHARDS),
]


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """Stand in for the Hub, and record what it is asked for."""
    asked = []

    def model_info(repository, timeout):
        asked.append(repository)
        names = FILES if repository.endswith("GGUF") else ["config.json", "model.safetensors"]
        return huggingface_hub.ModelInfo(id=repository, siblings=[{"rfilename": name} for name in names])

    def download(repository, name):
        asked.append(name)
        path = tmp_path / "hub" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return str(path)

    def convert(source, out, type, force):
        asked.append((source, type))
        out.write_text("converted")

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("rowloom.codegen.convert.convert", convert)
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return asked


@pytest.mark.parametrize(
    ("quant", "expected"),
    [(None, "m-Q4_K_M.gguf"), ("F16", "model.f16.gguf"), ("bf16", "m-BF16.gguf"), ("Q6_K", SHARDS[0])],
)
def test_chooses_the_file_of_a_quant(quant, expected):
    assert choose_gguf("a/b", FILES, quant) == expected


@pytest.mark.parametrize(
    "side",
    [
        "m.mmproj-Q8_0.gguf",
        "mmproj-Q8_0.gguf",
        "mtp-m-Q8_0.gguf",
        "m-Q8_0-MTP.gguf",
        "MTP/m-Q8_0.gguf",
        "m-Q8_0.imatrix.gguf",
        "imatrix_Q8_0.gguf",
        "m-draft-Q8_0.gguf",
        "dflash-Q8_0.gguf",
        "eagle3-m-Q8_0.gguf",
        "m-LoRA-Q8_0.gguf",
    ],
)
def test_never_chooses_a_side_file(side):
    model = "a-model-with-a-longer-name-Q8_0.gguf"
    assert choose_gguf("a/m", [side, model], "Q8_0") == choose_gguf("a/m", [side, model], None) == model
    assert choose_gguf("a/m", [side, "config.json"], "Q8_0") is None
    for files, quant in [([side, "m-Q4_0.gguf"], "Q8_0"), ([side], "Q8_0"), ([side], None)]:
        with pytest.raises(RowloomError, match="has no .*Q8_0 model"):
            choose_gguf("a/m", files, quant)


@pytest.mark.parametrize("name", ["m-MTP", "m-Vision", "Eagle-7B", "Explorator"])
def test_a_model_may_have_such_a_word_in_its_own_name(name):
    files = ["mtp-m-Q8_0.gguf", f"{name}-Instruct-Q8_0.gguf"]
    assert choose_gguf(f"a/{name}-GGUF", files, "Q8_0") == files[1]


@pytest.mark.parametrize("model", ["m.Q4_K_M.iMatrix.gguf", "m-Q4_K_M-imatrix.gguf", "m-imatrix-Q4_K_M.gguf"])
def test_a_model_may_say_that_it_was_made_with_an_importance_matrix(model):
    files = [model, "m-imatrix.gguf", "imatrix-m-Q4_K_M.gguf"]
    assert choose_gguf("a/m", files, "Q4_K_M") == choose_gguf("a/m", files, None) == model
    assert choose_gguf("a/m", [*files, "m-Q4_K_M.gguf"], None) == "m-Q4_K_M.gguf"


def test_forgets_a_side_file_that_an_earlier_version_chose(requests, tmp_path):
    resolve_model("a/b-GGUF:F16")
    (side := tmp_path / "b.mmproj-f16.gguf").touch()
    (record,) = (tmp_path / "home").rglob("*.json")
    record.write_text(json.dumps([str(side)]))
    assert resolve_model("a/b-GGUF:F16").name == "model.f16.gguf"


def test_a_missing_quant_lists_the_files():
    with pytest.raises(RowloomError, match="no Q4_0 model.*m-BF16.gguf"):
        choose_gguf("a/b", FILES, "Q4_0")


@pytest.mark.parametrize("spec", ["a/b-GGUF:q6_k", f"a/b-GGUF/{SHARDS[0]}", f"a/b-GGUF:{SHARDS[1]}"])
def test_downloads_all_shards_once_and_again_if_one_is_deleted(requests, tmp_path, spec):
    assert resolve_model(spec) == tmp_path / "hub" / SHARDS[0]
    assert requests[-2:] == SHARDS
    requests.clear()
    assert resolve_model(spec) == tmp_path / "hub" / SHARDS[0]
    assert requests == []
    (tmp_path / "hub" / SHARDS[1]).unlink()
    resolve_model(spec)
    assert requests[-2:] == SHARDS


def test_converts_safetensors_once(requests):
    assert resolve_model(None) == resolve_model(None) != resolve_model("a/b:q8_0")
    assert requests == [("HuggingFaceTB/SmolLM2-135M-Instruct", "Q6_0_R4"), "a/b", ("a/b", "Q8_0")]


@pytest.mark.parametrize("change", ["converter", "cut", "deleted"])
def test_converts_again_without_a_new_look_up(requests, monkeypatch, change):
    path = resolve_model("a/b")
    requests.clear()
    if change == "converter":
        monkeypatch.setattr(model_source, "source_digest", lambda *_: "another")
    elif change == "cut":
        path.write_text("conv")
    else:
        path.unlink()
    assert resolve_model("a/b") == resolve_model("a/b") == path
    assert requests == [("a/b", "Q6_0_R4")] and path.read_text() == "converted"


def test_converts_to_a_mix_and_leaves_nothing_for_an_unknown_type(requests):
    path = resolve_model("a/b:q4_k_m")
    assert requests[-1] == ("a/b", "Q4_K_M")
    with pytest.raises(RowloomError, match="cannot quantize to IQ2_XS"):
        resolve_model("a/b:iq2_xs")
    assert not list(path.parent.glob("*IQ2_XS*"))


def test_a_local_path_wins_and_a_mistyped_one_is_not_sent_anywhere(requests):
    Path("models").mkdir()
    Path("models/mine").touch()
    assert resolve_model("models/mine") == Path("models/mine")
    for spec in [
        "m.gguf",
        "other/m.gguf",
        "models/deep/m.gguf",
        "/a/b",
        "./a/b",
        "../b",
        "my dir/b",
        "~nouser/x.gguf",
    ]:
        with pytest.raises(RowloomError, match="no such file"):
            resolve_model(spec)
    with pytest.raises(RowloomError, match="is a folder"):
        resolve_model("models")
    assert requests == []


def test_an_unreachable_hub_gets_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        changes = {"HF_ENDPOINT": endpoint, "no_proxy": "127.0.0.1", "HF_HOME": str(tmp_path)}
        script = "from rowloom.codegen.cli.main import main; main(['run', '-m', 'a/b', '-p', 'Hi'])"
        environment = os.environ | changes | {"ROWLOOM_HOME": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot get a/b:") and result.stderr.count("\n") == 1
