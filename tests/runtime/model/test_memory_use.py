"""Peak memory, each time in a process of its own."""

import subprocess
import sys

import numpy as np
import pytest

from tiny_models import write_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MB = 1 << 20
Q8_0 = 8
PROBE = """
import re, sys
from rowloom.runtime import Kernels, Model

def peak():
    print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))

kernels = Kernels.load(sys.argv[1])
peak()
model = Model.load(sys.argv[2], kernels, threads=1)  # when a second thread first takes work is chance
for length in sys.argv[3:]:
    model.evaluate([7] * int(length))
    peak()
"""
CAPPED = """
import pathlib, random, re, resource, sys
from rowloom.runtime import Kernels, Model, RowloomError

kernels, path = Kernels.load(sys.argv[1]), pathlib.Path(sys.argv[2])
cap = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) + (500 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
whole, generator = path.read_bytes(), random.Random(0)
header = whole.index(b"output.weight", whole.index(b"output_norm")) + 50
for mutations in [0, *[1] * 300]:
    data = bytearray(whole)
    for _ in range(mutations):
        data[generator.randrange(header)] = generator.choice([0, 1, 2, 8, 30, 64, 127, 255])
    path.write_bytes(data)
    try:
        with Model.load(path, kernels, threads=1) as model:
            model.logits([1, 2, 3])
        print("ran")
    except RowloomError as error:
        print(error)
"""


def peaks(folder, path, *prompts):
    """Before loading, and after each prompt."""
    command = [sys.executable, "-c", PROBE, folder, path, *map(str, prompts)]
    return [int(line) for line in subprocess.check_output(command).split()]


@pytest.mark.parametrize("tied", [True, False])
def test_loading_holds_one_copy_of_the_weights_that_it_uses(tied, native_build, tmp_path):
    size = 96 * MB // (4 * 34) // 16 * 16 * (4 * 34)
    table = (Q8_0, (128, size // (4 * 34)), bytes(size))
    tensors = {"token_embd.weight": table, "output.weight": None if tied else table}
    path = write_model(tmp_path / "large.gguf", changes={"context_length": 1 << 17}, tensors=tensors)
    before, after = peaks(native_build, path, 4)
    path.unlink()
    assert size < after - before < size + 45 * MB


def test_a_long_prompt_adds_only_its_kv_cache(native_build, tmp_path):
    path = write_model(tmp_path / "long.gguf", "qwen3", {"context_length": 1 << 17})
    _, usual, long = peaks(native_build, path, 512, 4500)
    cache = 4500 * 2 * 2 * 2 * 64 * np.float16().itemsize  # layers, keys and values, heads, their size
    assert cache / 2 < long - usual < cache + 2 * MB


def test_a_huge_context_and_damaged_headers_fit_under_a_memory_cap(native_build, tmp_path):
    path = write_model(tmp_path / "model.gguf", "qwen3moe", {"block_count": 1, "context_length": 1 << 24})
    lines = subprocess.check_output([sys.executable, "-c", CAPPED, native_build, path]).splitlines()
    assert len(lines) == 301 and lines[0] == b"ran"
    assert sum(line.startswith(bytes(path)) for line in lines) == 301 - lines.count(b"ran") > 150
