"""The llama.cpp adapter, inside the programs and libraries of $LLAMA_CPP_BIN."""

import http.client
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hosted import CLOSE, adapter_line, divergence, predictions, run, write_lora, write_quantised_model
from outside import outside
from rowloom.codegen import build
from rowloom.codegen.model_source import resolve_model

PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def program(name):
    return outside("LLAMA_CPP_BIN", name)


@pytest.fixture
def model(tmp_path):
    return write_quantised_model(tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def smol():
    program("llama-perplexity")
    return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0")


def test_perplexity_of_a_real_model_is_within_a_percent(adapter, smol, tmp_path):
    def perplexity(**variables):
        # On a few hundred tokens, another rounding of the activations can move it by a percent.
        scored, logs, output = predictions(
            program("llama-perplexity"), smol, tmp_path, ["--no-warmup"], 256, 3072, **variables
        )
        return np.exp(-logs[np.arange(len(scored)), scored].mean()), output

    (stock, _), (adapted, output) = perplexity(), perplexity(LD_PRELOAD=adapter)
    assert "took 211 matrices (q8_0)" in adapter_line(output)
    assert 5 < stock < 30
    assert adapted == pytest.approx(stock, rel=0.01)
    assert adapted != stock


def test_llama_cli_answers(adapter, smol):
    options = ["-p", "What is the capital of France?", "--single-turn", "-n", 12, "--temp", 0, "-t", 2]
    output = run([program("llama-cli"), "-m", smol, "-c", 256, *options], LD_PRELOAD=adapter)
    assert "took 211 matrices" in adapter_line(output) and "Paris" in output


@pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="needs llama-cpp-python")
@pytest.mark.parametrize("preloaded", [True, False])
def test_llama_cpp_python_answers(adapter, smol, preloaded):
    script = (
        "import ctypes, sys, llama_cpp; sys.argv[2:] and ctypes.CDLL(sys.argv[2]);"
        "model = llama_cpp.Llama(sys.argv[1], n_threads=2, n_threads_batch=2, verbose=False);"
        "print(model('The capital of France is', max_tokens=4, temperature=0))"
    )
    command = [sys.executable, "-c", script, smol]
    output = run(command, LD_PRELOAD=adapter) if preloaded else run([*command, adapter])
    assert "took 211 matrices" in adapter_line(output) and "Paris" in output


def test_copied_weights_are_released(adapter, smol):
    command = [program("llama-bench"), "-m", smol, "-p", 0, "-n", 1, "-r", 1, "-t", 2]
    stock, adapted = (
        int(run([sys.executable, "-c", PEAK_MEMORY, "env", f"LD_PRELOAD={preload}", *command]))
        for preload in ("", adapter)
    )
    assert adapted < 1.1 * stock


@pytest.mark.parametrize(
    "case, options, took",
    [
        ("llama", [], "took 15 matrices (q8_0)"),
        ("llama", ["-ub", 1], "took 15 matrices"),
        ("llama", ["--no-repack", "-ub", 8], "without repacking (q8_0)"),
        ("qwen3moe", ["-t", 3], "took 15 matrices"),
        ("qwen3moe", ["-ub", 1], "took 15 matrices"),
    ],
)
def test_models_agree_with_stock(adapter, tmp_path, case, options, took):
    model = write_quantised_model(tmp_path / "model.gguf", case)
    found, line = divergence(program("llama-perplexity"), model, adapter, tmp_path, options)
    assert took in line
    assert found < CLOSE


@pytest.mark.parametrize("case", ["llama", "qwen3moe"])
def test_a_much_older_host_with_other_layouts(adapter, tmp_path, case):
    model = write_quantised_model(tmp_path / "model.gguf", case)
    found, line = divergence(
        outside("OLD_LLAMA_CPP_BIN", "llama-perplexity"), model, adapter, tmp_path, ["-fa"]
    )
    assert "took 15 matrices" in line and found < CLOSE


def test_a_lora_agrees_with_stock(adapter, model, tmp_path):
    lora, perplexity = ["--lora", write_lora(tmp_path / "lora.gguf")], program("llama-perplexity")
    assert divergence(perplexity, model, adapter, tmp_path, lora)[0] < CLOSE
    assert divergence(perplexity, model, adapter, tmp_path, only_adapted=lora)[0] > 10 * CLOSE


def test_types_that_the_build_lacks_stay_with_the_host(tmp_path):
    adapter = build("native", "Q8_0", adapters="llama.cpp") / "librowloom-llama.so"
    model = write_quantised_model(tmp_path / "model.gguf", format="Q4_0")
    found, line = divergence(program("llama-perplexity"), model, adapter, tmp_path)
    assert line == "rowloom: took nothing, as this build has no kernels for q4_0"
    assert found < CLOSE


def test_as_a_backend(adapter, model):
    command = [program("llama-bench"), "-m", model, "-p", 4, "-n", 0, "-r", 1, "-t", 2]
    assert "took 15 matrices" in adapter_line(run(command, GGML_BACKEND_PATH=adapter))


def test_the_example(model):
    folders = [program("llama-bench").parent, Path(sys.executable).parent, os.environ["PATH"]]
    script = ["env", "-C", Path(__file__).parents[3], "examples/llama_cpp.sh"]
    output = run(
        [*script, model, "-p", 8, "-n", 2, "-r", 1, "-t", 2], PATH=os.pathsep.join(map(str, folders))
    )
    assert "took 15 matrices" in adapter_line(output) and "tg2" in output


def test_a_server_answers_several_requests_at_once(adapter, smol, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def request(method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        connection.request(method, path, body and json.dumps(body))
        response = connection.getresponse()
        return response.status, json.load(response)

    def ready():
        try:
            return request("GET", "/health")[0] == 200
        except ConnectionError:
            return False

    def complete(prompt):
        return request("POST", "/completion", {"prompt": prompt, "n_predict": 12, "temperature": 0})[1]

    answers = {
        "The capital of France is": "Paris",
        "1, 2, 3, 4, 5, 6,": "7, 8",
        "Monday, Tuesday, Wednesday,": "Thursday",
        "A B C D E F G": "H I",
    }
    options = ["-m", smol, "--host", "127.0.0.1", "--port", port, "-np", 4, "-c", 1024, "-t", 2]
    command, log = list(map(str, [program("llama-server"), *options])), tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | {"LD_PRELOAD": str(adapter)}, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not ready():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            with ThreadPoolExecutor(len(answers)) as pool:
                results = list(pool.map(complete, answers))
        finally:
            server.kill()
    for result, expected in zip(results, answers.values(), strict=True):
        assert expected in result["content"]
    assert len({result["id_slot"] for result in results}) > 1
    assert "took 211 matrices" in adapter_line(log.read_text())
