"""Flash attention as llama.cpp lays it out, against NumPy in double precision: ggml_attention.py LIBRARY"""

import ctypes
import sys

import gguf
import numpy as np
from ggml_calls import Context, Ggml, assert_close

from attention_reference import causal_bias, reference

random = np.random.default_rng(0)
ggml = Ggml(sys.argv[1])
context = Context(ggml)
SCALE = 0.125


def stored(x, name):
    """A tensor of that type, and the floats that it holds."""
    kind = gguf.GGMLQuantizationType[name]
    data = gguf.quants.quantize(x.astype("f"), kind)
    tensor = context.new_tensor_4d(int(kind), *x.shape[::-1])
    ctypes.memmove(ggml.call("get_data", tensor), data.tobytes(), data.nbytes)
    return tensor, gguf.quants.dequantize(data.view(np.uint8), kind)


def heads(name, *shape):
    """[sequence][token][head][element] in memory, and with its heads outside its tokens for ggml."""
    tensor, floats = stored(random.normal(size=shape), name)
    return context.permute(tensor, 0, 2, 1, 3), floats


def check(name, tokens, positions, sequences=1, masked=True, sinks=False, cap=0.0, alibi=0.0, taken=True):
    q, queries = heads("F32", sequences, tokens, 6, 64)
    (k, keys), (v, values) = (heads(name, sequences, positions, 3, 64) for _ in "kv")
    bias = np.stack(
        [
            causal_bias(tokens, positions, 300 * i) if masked else np.zeros((tokens, positions))
            for i in range(sequences)
        ]
    )
    mask = (
        stored(np.pad(bias[:, None], [(0, 0), (0, 0), (0, -tokens % 64), (0, 0)]), "F16")[0] if masked else 0
    )
    node = context.flash_attn_ext(q, k, v, mask, SCALE, alibi, cap)
    scores = random.normal(4, 1, 6).astype("f") if sinks else None
    if sinks:
        ggml.call("flash_attn_ext_add_sinks", node, context.put(scores))
    found = context.compute(node).copy()
    assert ggml.was_taken(node) == taken, name
    if not taken:
        return
    expected = [
        reference(*each, SCALE, cap, scores) for each in zip(queries, keys, values, bias, strict=True)
    ]
    assert_close(found, np.stack(expected), 2e-3, name)
    for threads in (1, 7):
        assert (context.compute(node, threads=threads) == found).all(), name


check("F16", 1, 700, sequences=2, sinks=True)
check("F16", 40, 50, masked=False)
check("BF16", 70, 300, cap=1.5)
check("Q8_0", 2, 520)
check("Q4_0", 9, 520, sequences=2)
check("Q4_1", 1, 32, taken=False)
check("F16", 1, 32, alibi=8.0, taken=False)
