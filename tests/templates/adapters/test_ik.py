"""The ik_llama.cpp adapter, inside the programs of $IK_LLAMA_BIN."""

import re
import shutil
from pathlib import Path

import pytest

from hosted import CLOSE, divergence, run, write_quantised_model
from outside import outside

DENSE = 13  # products of two layers with fused gates, and of the output


@pytest.mark.parametrize(
    "case, options, fewest",
    [
        ("llama", [], DENSE),
        ("llama", ["-ub", 1], DENSE),
        ("llama", ["-rtr"], DENSE),
        ("llama", ["-no-fug", "-no-fa"], DENSE + 2),
        ("gemma3", [], 7 * 6),  # GELU
        ("qwen3moe", ["-t", 3], DENSE + 16),
        ("qwen3moe", ["-ub", 1], DENSE + 8),
        ("qwen3moe", ["-no-fmoe"], DENSE + 24),
        ("qwen3moe", ["-muge"], DENSE + 16),  # up and gate in one tensor
    ],
)
def test_models_agree_with_stock(adapters, tmp_path, case, options, fewest):
    program = outside("IK_LLAMA_BIN", "llama-perplexity")
    model = write_quantised_model(tmp_path / "model.gguf", case)
    found, line = divergence(
        program, model, adapters / "librowloom-ik.so", tmp_path, ["--no-warmup", *options]
    )
    assert int(re.search(r"took (\d+) matrix products", line)[1]) >= fewest
    assert found < CLOSE


def test_mainline_keeps_everything(adapters, tmp_path):
    program = outside("LLAMA_CPP_BIN", "llama-perplexity")
    model = write_quantised_model(tmp_path / "model.gguf")
    found, line = divergence(program, model, adapters / "librowloom-ik.so", tmp_path)
    assert line == "rowloom: took nothing, as the host is no known version of ik_llama.cpp"
    assert found < 1e-5


def test_a_host_with_other_arguments_keeps_everything(adapters, tmp_path):
    program = outside("IK_LLAMA_BIN", "llama-perplexity")
    changer = tmp_path / "changer.so"
    run(["cc", "-shared", "-fPIC", Path(__file__).with_name("ik_other_arguments.c"), "-o", changer])
    model = write_quantised_model(tmp_path / "model.gguf")
    preloaded = f"{changer}:{adapters}/librowloom-ik.so:{shutil.copy(changer, tmp_path / 'after.so')}"
    found, line = divergence(program, model, preloaded, tmp_path)
    assert line.endswith(
        "nothing, as this ik_llama.cpp cannot be served: iqk_mul_mat_4d is not called as expected"
    )
    assert found < 1e-5


def test_beside_another_build_and_the_other_adapter(adapters, adapter, tmp_path):
    program = outside("IK_LLAMA_BIN", "llama-perplexity")
    first = adapters / "librowloom-ik.so"
    preloaded = f"{adapter}:{first}:{shutil.copy(first, tmp_path / 'second.so')}"
    found, line = divergence(program, write_quantised_model(tmp_path / "model.gguf"), preloaded, tmp_path)
    assert "kernels took" in line and found < CLOSE
