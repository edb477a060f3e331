"""Models in the types that only the newest hosts write: our runtime and our adapters against those hosts."""

import re

import numpy as np
import pytest

from hosted import CLOSE, TEXT, adapter_line, predictions
from known_weights import IN_IK, IN_LLAMA_CPP, peers_dequantizer
from outside import outside
from rowloom.runtime import Model, Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights
from tiny_gguf import write_gguf
from tiny_models import describe
from tiny_text import vocabulary

CONTEXT = 64
FEW = 8  # tokens for which nobody rounds the weights, so that a wrong factor stands out
# ik_llama.cpp needs 512 columns for IQ1_BN. With every expert in use, no rounding can pick another.
SIZES = {
    "llama": {"embedding_length": 512, "feed_forward_length": 512},
    "qwen3moe": {
        "embedding_length": 256,
        "expert_feed_forward_length": 256,
        "expert_count": 3,
        "expert_used_count": 3,
    },
}


def write_model(path, case, formats, kernels):
    """Matrices take the formats in turn, by their role. ik_llama.cpp wants a gate and an up matrix alike."""
    keys = vocabulary("qwen2", add_bos_token=True)
    metadata, tensors = describe(case, SIZES[case] | {"vocab_size": len(keys["tokenizer.ggml.tokens"])})
    generator, roles = np.random.default_rng(0), {}
    for name, array in list(tensors.items()):
        if name.startswith("blk") and array.ndim > 1 and "gate_inp" not in name:
            format = formats[roles.setdefault(name.replace("gate", "up"), len(roles)) % len(formats)]
            rows, cols = array.size // array.shape[-1], array.shape[-1]
            data = random_weights(FORMATS[format], rows, cols, generator).reshape(rows, -1)
            factor = 1 / (kernels.dequantize(Tensor(data, format, rows, cols)).std() * np.sqrt(cols))
            if header := tensor_type(format).header_bytes:
                data[:, :header].view(f"f{header}")[:] *= factor
            else:
                tensors[name.replace("weight", "scale")] = np.full(array.shape[:-2] or 1, factor, np.float32)
            tensors[name] = tensor_type(format).id, array.shape[::-1], data.tobytes()
    return write_gguf(path, metadata | keys, tensors)


def mean_divergence(first, second):
    return abs((np.exp(first) * (first - second)).sum(1).mean())


@pytest.mark.parametrize(
    ("host", "case", "types", "batch"),
    [
        ("llama", "llama", IN_LLAMA_CPP, CONTEXT),
        ("llama", "llama", ["NVFP4"], FEW),
        ("llama", "qwen3moe", ["NVFP4"], FEW),
        ("ik", "llama", IN_IK, CONTEXT),
        ("ik", "llama", ["IQ2_KT"], FEW),
        ("ik", "qwen3moe", ["IQ2_KT"], FEW),
    ],
)
def test_the_adapter_and_the_runtime_agree_with_a_host(host, case, types, batch, adapters, kernels, tmp_path):
    close = CLOSE / 4 if batch == FEW else CLOSE
    program = outside("IK_LLAMA_BIN" if host == "ik" else "LLAMA_CPP_BIN", "llama-perplexity")
    for name in types:  # an older host skips the test
        peers_dequantizer("ik_llama.cpp" if host == "ik" else "llama.cpp", name)
    path = write_model(tmp_path / "model.gguf", case, types, kernels)
    scored, stock, _ = predictions(program, path, tmp_path, ["-ub", batch], tokens=CONTEXT)
    _, adapted, output = predictions(
        program, path, tmp_path, ["-ub", batch], tokens=CONTEXT, LD_PRELOAD=adapters / f"librowloom-{host}.so"
    )
    taken = re.search(r"took .*?\((.*?)\)", adapter_line(output))[1].upper().split(", ")
    assert set(types) <= set(taken)
    assert mean_divergence(stock, adapted) < close
    with Model.load(path, kernels, threads=1, batch=batch) as model:
        tokens = model.tokenizer.encode(TEXT[:2000])[:CONTEXT]
        assert tokens[-len(scored) :] == scored.tolist()
        logits = model.logits(tokens)[-len(scored) - 1 : -1]
    assert mean_divergence(stock, logits - np.log(np.exp(logits).sum(1, keepdims=True))) < close
