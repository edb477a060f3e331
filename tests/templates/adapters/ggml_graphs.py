"""A weight's products and its other readers: ggml_graphs.py LIBRARY [ADAPTER...]"""

import ctypes
import sys
import tempfile

import gguf
import numpy as np
from ggml_calls import F32, Q8_0, USAGE_ANY, Context, Ggml, assert_close

MATRICES, ROWS, COLS = 3, 48, 96
ROW = COLS // 32 * 34
ROUNDING = 0.02  # of the activations to 8 bits

random = np.random.default_rng(0)


def floats(*shape):
    return random.normal(size=shape).astype("f")


STORED = gguf.quants.quantize(floats(MATRICES, ROWS, COLS), Q8_0)
EXACT = gguf.quants.dequantize(STORED, Q8_0)
FLAT = EXACT.reshape(-1, COLS)


def check(name, make, expected, threads=3):
    source = STORED.copy()
    w = ggml.load_weight(source)
    assert (source == STORED).all(), "private memory was released"
    source[:] = 0
    assert_close(context.compute(make(w), threads=threads), expected, ROUNDING, name)


def rows(w, first, count, column=0, cols=COLS):
    return context.view_2d(w, cols, count, ROW, first * ROW + column // 32 * 34)


def times(w, x):
    return context.mul_mat(w, context.put(x))


def check_shapes(tokens):
    x = floats(2, 2 * MATRICES, tokens, COLS)
    one, narrow = x[0, 0], x[0, 0, :, :64].copy()
    broadcast = x @ EXACT.repeat(2, 0).swapaxes(1, 2)
    permuted = context.permute(context.put(x.swapaxes(1, 2).copy()), 0, 2, 1, 3)
    check("broadcast", lambda w: times(w, x), broadcast)
    check("permuted", lambda w: context.mul_mat(w, permuted), broadcast)
    check("batches", lambda w: times(rows(w, 0, ROWS), x), x @ EXACT[0].T)
    check("whole groups", lambda w: times(rows(w, 16, 64), one), one @ FLAT[16:80].T)
    check("cut groups", lambda w: times(rows(w, 3, 21), one), one @ FLAT[3:24].T)
    check("columns", lambda w: times(rows(w, 0, ROWS, 32, 64), narrow), narrow @ EXACT[0, :, 32:].T)


def check_experts(tokens, slots):
    ids = np.array([random.permutation(MATRICES)[:2] for _ in range(tokens)], "i")
    x = floats(tokens, slots, COLS)
    expected = (EXACT[ids] @ x[..., None])[..., 0]
    check("experts", lambda w: context.mul_mat_id(w, context.put(x), context.put(ids)), expected)


def check_other_readers():
    ids = np.array([100, 3], "i")
    check("rows", lambda w: context.get_rows(rows(w, 0, len(FLAT)), context.put(ids)), FLAT[ids])
    check("cast", lambda w: context.cast(w, F32), EXACT)


def check_life_of_a_weight(w):
    """It is multiplied, read back, changed and multiplied again."""
    x, copy = floats(2, COLS), np.zeros_like(STORED)
    assert_close(context.compute(times(rows(w, 0, ROWS), x)), x @ EXACT[0].T, ROUNDING)
    ggml.call("backend_tensor_get", w, copy.ctypes.data, 0, copy.size)
    assert (copy == STORED).all()
    ggml.call("backend_tensor_set", w, bytes(ROW), ROW, ROW)
    ggml.call("backend_tensor_memset", w, 0, 5 * ROW, ROW)
    kept = ~np.isin(np.arange(ROWS), [1, 5])
    assert_close(context.compute(times(rows(w, 0, ROWS), x)), x @ EXACT[0].T * kept, ROUNDING)


def check_ways_to_load():
    check_life_of_a_weight(ggml.load_weight(STORED))

    w = ggml.new_weight(EXACT.shape)
    for start in range(0, STORED.size, 1000):
        ggml.call("backend_tensor_set", w, STORED.ctypes.data + start, start, min(1000, STORED.size - start))
    check_life_of_a_weight(w)

    with tempfile.NamedTemporaryFile() as file:
        STORED.tofile(file.name)
        mapped = np.memmap(file.name, "u1", "r", shape=STORED.shape)
        used, unused = ggml.load_weight(mapped), ggml.load_weight(mapped)
        del mapped  # a host unmaps what it has loaded
        check_life_of_a_weight(used)
        assert_close(context.compute(context.cast(unused, F32)), EXACT, 1e-6)

        staging = np.memmap(file.name, "u1", "r+", shape=STORED.shape)
        w = ggml.load_weight(staging)
        staging[:] = 0
        check_life_of_a_weight(w)


def check_as_in_an_rpc_server():
    """It has plain buffers, and is not told what they are for."""
    w = ggml.load_weight(STORED, kind=ggml.call("backend_cpu_buffer_type"), usage=USAGE_ANY)
    x = floats(MATRICES, 2, COLS)
    product = times(w, x)
    assert_close(context.compute(product), x @ EXACT.swapaxes(1, 2), ROUNDING)
    print("plain buffer taken:", ggml.was_taken(product))


if __name__ == "__main__":
    ggml = Ggml(sys.argv[1])
    for adapter in sys.argv[2:]:
        ctypes.CDLL(adapter).ggml_backend_init()
    context = Context(ggml)
    for tokens in (1, 5):
        check_shapes(tokens)
        check_experts(tokens, slots=1)
        check_experts(tokens, slots=2)
    many = floats(MATRICES, 200, COLS)
    check("split tokens", lambda w: times(w, many), many @ EXACT.swapaxes(1, 2), threads=4)
    check_other_readers()
    check_ways_to_load()
    check_as_in_an_rpc_server()
