"""Seeded damage to a whole model's header, from the reader through the tokenizer to the kernels."""

import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from rowloom.runtime import Kernels, Model, RowloomError
from rowloom.runtime.gguf.file import GgufFile
from tiny_gguf import mutate
from tiny_models import write_talking_model


@pytest.mark.parametrize("pre", [None, "qwen2"])
def test_a_damaged_model_runs_or_gets_one_line_under_a_memory_cap(native_build, tmp_path, pre):
    path = write_talking_model(tmp_path / "m.gguf", pre=pre)
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, __file__, native_build, path, "200"]
    outcomes = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert len(outcomes) == 200
    assert set(outcomes) == {"ran", "refused in 1 line"}


def talk_to_mutants(kernels, path, count):
    clean = path.read_bytes()
    header = clean[: min(tensor.offset for tensor in GgufFile.open(path).tensors.values())]
    # The sizes and the tensors, at the header's two ends, get as much damage as the long vocabulary.
    vocabulary, after = header.index(b"tokenizer.ggml.tokens"), header.index(b"tokenizer.chat_template")
    parts = [(0, vocabulary), (vocabulary, after), (after, len(header))]
    for seed in range(count):
        start, stop = parts[seed % len(parts)]
        with path.open("r+b") as file:
            file.write(header[:start] + mutate(header[start:stop], stop - start, random.Random(seed)))
            file.write(header[stop:])
        try:
            with Model.load(path, kernels, threads=1) as model:
                list(model.chat([{"role": "user", "content": "Hello there 🦙"}], max_tokens=2, seed=0))
            print("ran")
        except RowloomError as error:
            print(f"refused in {len(str(error).splitlines())} line")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    talk_to_mutants(Kernels.load(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
