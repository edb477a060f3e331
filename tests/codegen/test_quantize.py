import re
import subprocess

import gguf
import numpy as np
import pytest

from outside import outside
from rowloom.codegen.cli.main import main
from rowloom.codegen.convert import convert
from rowloom.codegen.quantize import Recipe, quantize
from rowloom.codegen.repack import repack
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from tiny_checkpoint import make_model, save_model
from tiny_gguf import write_gguf

pytestmark = pytest.mark.usefixtures("shared_kernels")
EXPERTS = np.random.default_rng(0).normal(size=(2, 32, 64)).astype(np.float32)
NAME = "blk.0.ffn_up_exps.weight"


@pytest.fixture
def source(tmp_path):
    return write_gguf(
        tmp_path / "in.gguf", {"general.alignment": 64}, {NAME: EXPERTS, "norm.weight": EXPERTS[0, 0]}
    )


def decoded(path):
    tensor = gguf.GGUFReader(path).tensors[0]
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def test_each_expert_follows_its_own_importance(tmp_path, source):
    sums = np.ones((2, 64), np.float32)
    sums[0, 5] = sums[1, 40] = 1e4
    imatrix = write_gguf(tmp_path / "imatrix.gguf", {}, {f"{NAME}.in_sum2": sums})
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", "--imatrix", str(imatrix), str(source), str(tmp_path / "out.gguf"), "q4_0"])
    errors = np.abs(decoded(tmp_path / "out.gguf") - EXPERTS).mean(1)
    assert errors.argmin(1).tolist() == [5, 40] and errors.max() < 0.2
    metadata = GgufFile.open(tmp_path / "out.gguf").metadata
    assert (metadata["general.file_type"], metadata["quantize.imatrix.file"]) == (2, "imatrix.gguf")


def test_refuses_the_importance_of_another_model(tmp_path, source):
    imatrix = write_gguf(tmp_path / "imatrix.gguf", {}, {"other.in_sum2": EXPERTS[0]})
    with pytest.raises(RowloomError, match="names none"):
        quantize(source, tmp_path / "out.gguf", "Q4_0", imatrix=imatrix)


def test_requantises_when_allowed_and_repacks_when_that_is_enough(tmp_path, source):
    plain, interleaved, again = (tmp_path / name for name in "abc")
    quantize(source, plain, "Q4_0")
    quantize(plain, interleaved, "Q4_0_R8")
    quantize(interleaved, again, Recipe("F32", allow_requantize=True))
    np.testing.assert_array_equal(decoded(again), decoded(plain))


@pytest.mark.parametrize("name", [NAME, "norm.weight"])
def test_a_nan_leaves_the_old_output(tmp_path, name):
    tensors = {NAME: EXPERTS.copy(), "norm.weight": EXPERTS[0, 0].copy()}
    tensors[name].flat[-1] = np.nan
    source, out = write_gguf(tmp_path / "in.gguf", {}, tensors), tmp_path / "out.gguf"
    out.write_text("precious")
    with pytest.raises(RowloomError, match=f"{name} has a NaN"):
        quantize(source, out, "Q4_0", force=True)
    assert out.read_text() == "precious" and len(list(tmp_path.iterdir())) == 2


def test_neither_a_dry_run_nor_force_touches_the_input(tmp_path, source):
    before = source.read_bytes()
    assert [choice.size for choice in quantize(source, tmp_path / "out", "Q4_0", dry_run=True)] == [
        128 * 18,
        256,
    ]
    with pytest.raises(RowloomError, match="also the input"):
        quantize(source, source, "Q4_0", force=True)
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_ik_runs_what_we_write_and_repacks_as_we_do(tmp_path, monkeypatch, family):
    their_quantize, their_perplexity = (
        outside("IK_LLAMA_BIN", f"llama-{x}") for x in ("quantize", "perplexity")
    )
    monkeypatch.chdir(tmp_path)  # ik's programs leave a log there
    floats, plain, ours, theirs, text = (tmp_path / name for name in "abcde")
    convert(save_model(tmp_path / "model", *make_model(family, head_dim=64)), floats)
    quantize(floats, plain, "Q6_0")
    repack(plain, ours)
    subprocess.run([their_quantize, "--repack", plain, theirs, "Q6_0"], check=True, capture_output=True)
    for mine, other in zip(*(GgufFile.open(path).tensors.values() for path in (ours, theirs)), strict=True):
        assert (mine.type, mine.data.tobytes()) == (other.type, other.data.tobytes())

    def perplexity(path):
        options = ["-m", path, "-f", text, "-c", "256", "--chunks", "1", "-t", "1"]
        result = subprocess.run([their_perplexity, *options], check=True, capture_output=True, text=True)
        return float(re.search(r"PPL.* = ([\d.]+) \+", result.stdout + result.stderr)[1])

    text.write_text(" ".join(map(str, range(0, 9000, 37))))
    assert perplexity(ours) == pytest.approx(perplexity(floats), rel=0.1)


def test_copies_what_it_need_not_decode(tmp_path):
    data = np.random.default_rng(0).bytes(64 * 8 * 4)
    tensors = {
        "blk.0.table.weight": (26, (64, 8), data),
        "blk.0.ffn_gate_inp.weight": (28, (32, 8), data),
        "blk.0.attn_q.scale": (40, (64, 8), data[: 8 * 36]),
    }
    quantize(write_gguf(tmp_path / "in", {}, tensors | {NAME: EXPERTS}), tmp_path / "out", "Q4_0")
    written = GgufFile.open(tmp_path / "out").tensors
    assert {n: (written[n].type.id, written[n].shape, written[n].data.tobytes()) for n in tensors} == tensors


@pytest.mark.parametrize("allowed", [False, True])
def test_names_a_matrix_that_it_cannot_decode(tmp_path, allowed):
    source = write_gguf(tmp_path / "in", {}, {NAME: (28, (32, 8), bytes(32 * 8 * 8))})
    with pytest.raises(RowloomError, match=f"{NAME} is F64, which rowloom cannot decode"):
        quantize(source, tmp_path / "out", Recipe("Q4_0", allow_requantize=allowed))


def test_expands_a_home_folder(tmp_path, source, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    quantize("~/in.gguf", "~/out.gguf", "Q4_0")
    assert GgufFile.open(tmp_path / "out.gguf").tensors[NAME].type.name == "Q4_0"


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A folder and its GGUF file. Rows of 256 fill a K block, and the 96 of `ffn_down` do not."""
    folder = tmp_path_factory.mktemp("wide")
    saved = save_model(
        folder / "model", *make_model("llama", hidden_size=256, head_dim=64, intermediate_size=96)
    )
    convert(saved, folder / "floats.gguf")
    return saved, folder / "floats.gguf"


@pytest.mark.parametrize(
    "mix", ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_M", "IQ4_XS"]
)
def test_a_mix_has_the_types_and_the_label_of_llama_quantize(tmp_path, wide_model, mix):
    program, (_, floats) = outside("LLAMA_CPP_BIN", "llama-quantize"), wide_model
    subprocess.run([program, floats, tmp_path / "theirs", mix, "1"], check=True, capture_output=True)
    theirs = GgufFile.open(tmp_path / "theirs")
    ours = {choice.tensor.name: choice.type for choice in quantize(floats, "unused", mix, dry_run=True)}
    assert ours == {name: tensor.type for name, tensor in theirs.tensors.items()}
    assert Recipe(mix).mix.file_type == theirs.metadata["general.file_type"]


def test_converting_to_a_mix_is_quantising_afterwards_on_any_threads(tmp_path, wide_model):
    saved, floats = wide_model
    convert(saved, tmp_path / "direct", "q4_k_s", threads=1)
    quantize(floats, tmp_path / "later", "Q4_K_S", threads=3)
    assert (tmp_path / "direct").read_bytes() == (tmp_path / "later").read_bytes()
    assert GgufFile.open(tmp_path / "direct").metadata["general.file_type"] == 14
