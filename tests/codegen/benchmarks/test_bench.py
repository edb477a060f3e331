import json
import sys

import pytest

from outside import outside
from rowloom.codegen.benchmarks.llama_bench import LlamaBench
from rowloom.codegen.benchmarks.models import time_test
from rowloom.codegen.benchmarks.results import SpeedTest
from rowloom.codegen.library.machine import find_targets
from tiny_models import write_model, write_talking_model

# A peer with known speeds: 100 tokens a second, 120 with -rtr 1, and three times that on a twin.
PEER = """
import json, sys

if sys.argv[1] == "--help":
    print("  -n, --n-gen <n>\\n  -gp <pp,tg>\\n  -rtr, --run-time-repack <0|1> (default: 0)")
    sys.exit()
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "unreadable" in flags["-m"]:
    sys.exit("failed to load model")
speed = (120 if "-rtr" in flags else 100) * (3 if "twin" in flags["-m"].split("/")[-1] else 1)
tests = [(int(n), 0) for n in flags["-p"].split(",")] + [(0, int(n)) for n in flags["-n"].split(",")]
tests += [tuple(map(int, flags["-gp"].split(",")))] if "-gp" in flags else []
print("===== a remark [on stdout]")
rows = [dict(build_commit="abc", n_prompt=p, n_gen=n, samples_ts=[1, speed]) for p, n in tests if p or n]
print(json.dumps(rows))
"""
# A token takes a millisecond for each token of the prompt, or half that without paged attention.
OPENVINO_GENAI = """
from types import SimpleNamespace as Object
__version__ = "2026.4-abc"

def LLMPipeline(path, device, INFERENCE_NUM_THREADS, ATTENTION_BACKEND="PA"):
    def generate(ids, **options):
        milliseconds = ids.size / (2 if ATTENTION_BACKEND == "SDPA" else 1)
        return Object(perf_metrics=Object(get_tpot=lambda: Object(mean=milliseconds)))
    return Object(generate=generate)
"""


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf")


@pytest.fixture
def peer(tmp_path):
    path = tmp_path / "llama-bench"
    path.write_text(f"#!{sys.executable} -S\n{PEER}")
    path.chmod(0o755)
    return path


def test_lists_give_every_combination(model, codegen):
    flags = ["-p", "4,16", "-n", "0,3", "-d", "0", "-d", "9", "-t", "1,2", "-r", "2"]
    rows = json.loads(codegen("bench", "-m", model, *flags, "-o", "json"))
    assert [(row["n_threads"], row["n_depth"], row["n_prompt"], row["n_gen"]) for row in rows] == [
        (threads, depth, *test)
        for threads in (1, 2)
        for depth in (0, 9)
        for test in ((4, 0), (16, 0), (0, 3))
    ]
    for row in rows:
        first, second = row["samples_ts"]
        assert row["avg_ts"] == pytest.approx((first + second) / 2)
        assert row["stddev_ts"] == pytest.approx(abs(first - second) / 2**0.5)


def test_a_test_starts_at_its_depth():
    class Recorder:
        vocabulary, tokens, calls = 10, [], []

        def evaluate(self, tokens, outputs=1):
            self.calls.append((len(self.tokens), len(tokens), outputs))
            self.tokens += tokens

        def rewind(self, length):
            del self.tokens[length:]

    for test in (SpeedTest(4, 0, 9), SpeedTest(0, 2, 9), SpeedTest(4, 0, 0)):
        time_test(Recorder(), test)
    assert Recorder.calls == [(0, 9, 0), (9, 4, 1), (9, 1, 1), (10, 1, 1), (0, 4, 1)]


def test_the_ratio_is_to_the_fastest_setting(model, peer, codegen, tmp_path):
    twin = write_model(tmp_path / "twin.gguf")
    flags = ["-p", "4", "-n", "2", "-d", "0,8", "-r", "2", "--against", peer, "--twin", twin]
    *rows, prompt_at_depth, generation_at_depth = json.loads(
        codegen("bench", "-m", model, *flags, "-o", "json")
    )
    for row in [*rows, generation_at_depth]:
        assert [each["samples_ts"] for each in row["peers"]] == [[360, 360], [300, 300], [120], [100]]
        assert row["ratio"] == pytest.approx(row["avg_ts"] / 360)
    assert prompt_at_depth["ratio"] is None


def test_a_switch_that_is_on_by_default_is_also_tried_off(peer, model):
    peer.write_text(peer.read_text().replace("-gp <pp,tg>", "--repack <0|1> (default: 1)"))
    assert {" ".join(setting.flags) for setting in LlamaBench(peer).settings([model])} == {
        "",
        "-rtr 1",
        "--repack 0",
        "-rtr 1 --repack 0",
    }


def test_a_python_with_openvino_is_a_peer(model, codegen, tmp_path, monkeypatch):
    (tmp_path / "openvino.py").write_text("Tensor = lambda ids: ids")
    (tmp_path / "openvino_genai.py").write_text(OPENVINO_GENAI)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = ["-p", "0", "-n", "2", "-d", "8", "-r", "1", "-t", "1", "--against", sys.executable, "-o", "json"]
    (row,) = json.loads(codegen("bench", "-m", model, *flags))
    assert [(each["flags"], each["avg_ts"]) for each in row["peers"]] == [(["--sdpa", "1"], 250), ([], 125)]
    assert row["peers"][0]["build_commit"] == "OpenVINO GenAI 2026.4"


def test_the_table_and_the_chart_name_the_results(model, peer, codegen, tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "speed.svg"
    table = codegen("bench", "-m", model, "-p", "4", "-n", "0", "-r", "1", "--against", peer, "--plot", chart)
    assert "120.00 +/- 0.00" in table and "llama-bench abc -rtr 1" in table
    assert "model, pp4" in chart.read_text() and "vs 120 t/s" in chart.read_text()


@pytest.mark.parametrize("variable", ["LLAMA_CPP_BIN", "IK_LLAMA_BIN"])
def test_real_peers_are_understood(variable, codegen, tmp_path):
    flags = [
        "-p",
        "0",
        "-n",
        "2",
        "-d",
        "4",
        "-r",
        "1",
        "-t",
        "1",
        "--against",
        outside(variable, "llama-bench"),
    ]
    (row,) = json.loads(
        codegen("bench", "-m", write_talking_model(tmp_path / "m.gguf"), *flags, "-o", "json")
    )
    assert row["ratio"] > 0 and row["peers"][0]["build_commit"]


def test_bad_requests_name_their_cause(model, peer, codegen, tmp_path):
    other, unreadable = (
        write_model(tmp_path / "other.gguf", "qwen2"),
        write_model(tmp_path / "unreadable.gguf"),
    )
    for flags, status, message in [
        (["-p", "4,x"], 2, "whole numbers"),
        (["-p", "0", "-n", "0"], 1, "nothing to time"),
        (["-t", "0"], 1, "0 threads"),
        (["--plot", tmp_path / "chart.txt"], 1, "use .png"),
        (["--against", tmp_path / "absent"], 1, "no such program"),
        (["--against", peer, "--twin", other], 1, "differs from"),
    ]:
        assert message in codegen("bench", "-m", model, *flags, status=status)
    errors = codegen("bench", "-m", unreadable, "-p", "2", "-n", "0", "--against", peer, status=1)
    assert "failed to load model" in errors and "no peer ran any test" in errors


def test_generation_as_a_share_of_the_bandwidth(model, codegen):
    prompt, generation = json.loads(
        codegen("bench", "-m", model, "-p", 4, "-n", 2, "-r", 1, "--bandwidth", "-o", "json")
    )
    assert "bandwidth_share" not in prompt and generation["bandwidth_share"] > 0


def test_kernels_beside_their_ceilings(codegen):
    report = json.loads(
        codegen("bench", "--kernels", "--formats", "q8_0", "-p", "1,64", "-r", 1, "-o", "json")
    )
    layout = f"Q8_0_W{find_targets('native')[0].memory_rows}"
    assert [(row["format"], row["layout"], row["tokens"]) for row in report["products"]] == [
        ("Q8_0", layout, 1),
        ("Q8_0", layout, 64),
    ]
    for row in report["products"]:
        shares = row["read_bytes"] / row["read_ceiling"], row["multiply_adds"] / report["ceilings"]["int8"]
        assert row["share"] == pytest.approx(max(shares))
        assert row["read_bytes"] / row["multiply_adds"] == pytest.approx(34 / 32 / row["tokens"])


def test_a_peer_that_is_no_ggml(codegen, peer):
    assert "no ggml" in codegen("bench", "--kernels", "--against", peer, status=1)
