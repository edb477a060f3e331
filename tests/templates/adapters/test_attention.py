"""Flash attention under llama.cpp."""

import sys
from pathlib import Path

import pytest

from hosted import CLOSE, cpu_library, divergence, run, write_quantised_model
from outside import outside

HERE = Path(__file__).parent


def test_caches_masks_and_options(adapter):
    command = [sys.executable, HERE / "ggml_attention.py", cpu_library()]
    assert run(command, LD_PRELOAD=adapter, PYTHONPATH=HERE.parents[1]) == ""


@pytest.mark.parametrize(("cache", "batch"), [("f16", 2), ("q8_0", 64)])
def test_a_model_agrees_with_stock(adapter, tmp_path, cache, batch):
    model = write_quantised_model(tmp_path / "model.gguf", "qwen3")
    options = ["-fa", "on", "-ctk", cache, "-ctv", cache, "-ub", batch]
    found, _ = divergence(outside("LLAMA_CPP_BIN", "llama-perplexity"), model, adapter, tmp_path, options)
    assert found < CLOSE
