"""Single operations on a weight in llama.cpp's first extra buffer type. The tests run it as a program."""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int64, c_size_t, c_void_p

import gguf
import numpy as np

F32, Q8_0, I32, USAGE_WEIGHTS = 0, 8, 26, 1
MATRICES, ROWS, COLS = 3, 48, 96
ROW = COLS // 32 * 34


class InitParameters(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]


def call(name, *arguments):
    function = getattr(ggml, f"ggml_{name}")
    function.restype = c_int64
    return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))


def new_context(no_alloc):
    return call("init", InitParameters(32 << 20, None, no_alloc))


def load_weights(stored):
    device = call("backend_reg_dev_get", call("backend_cpu_reg"), 0)
    lister = call(
        "backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
    )
    kind = ctypes.CFUNCTYPE(ctypes.POINTER(c_int64), c_int64)(lister)(device)[0]
    if not kind or c_char_p(call("backend_buft_name", kind)).value != b"ROWLOOM":
        kind = call("backend_cpu_buffer_type")
    context = new_context(no_alloc=True)
    w = call("new_tensor_3d", context, Q8_0, COLS, ROWS, MATRICES)
    call(
        "backend_buffer_set_usage", call("backend_alloc_ctx_tensors_from_buft", context, kind), USAGE_WEIGHTS
    )
    source = stored.copy()
    call("backend_tensor_set", w, source.ctypes.data, 0, source.size)
    assert (source == stored).all(), "private memory was released"
    return w


def check_operations():
    random, context = np.random.default_rng(0), new_context(no_alloc=False)
    stored = gguf.quants.quantize(random.normal(size=(MATRICES, ROWS, COLS)).astype("f"), Q8_0)
    exact = gguf.quants.dequantize(stored, Q8_0)

    def op(name, *arguments):
        return call(name, context, *arguments)

    def put(array):
        shape = (*array.shape[::-1], 1, 1, 1)[:4]
        tensor = op("new_tensor_4d", F32 if array.dtype == "f" else I32, *shape)
        ctypes.memmove(call("get_data", tensor), array.tobytes(), array.nbytes)
        return tensor

    def check(name, make, expected, threads=3):
        result, graph = make(load_weights(stored)), op("new_graph")
        call("build_forward_expand", graph, result)
        op("graph_compute_with_ctx", graph, threads)
        found = np.frombuffer(ctypes.string_at(call("get_data", result), 4 * expected.size), "f")
        assert np.abs(found - expected.ravel()).max() < 0.02 * np.abs(expected).max(), name

    def rows(w, first, count, column=0, cols=COLS):
        return op("view_2d", w, cols, count, ROW, first * ROW + column // 32 * 34)

    flat = exact.reshape(-1, COLS)
    for tokens in (1, 5):
        x = random.normal(size=(2, 2 * MATRICES, tokens, COLS)).astype("f")
        one, swapped, narrow = x[0, 0], x.swapaxes(1, 2).copy(), x[0, 0, :, :64].copy()
        broadcast = x @ exact.repeat(2, 0).swapaxes(1, 2)
        check("broadcast", lambda w, x=x: op("mul_mat", w, put(x)), broadcast)
        check("permuted", lambda w, x=swapped: op("mul_mat", w, op("permute", put(x), 0, 2, 1, 3)), broadcast)
        check("batches", lambda w, x=x: op("mul_mat", rows(w, 0, ROWS), put(x)), x @ exact[0].T)
        check("whole groups", lambda w, x=one: op("mul_mat", rows(w, 16, 64), put(x)), one @ flat[16:80].T)
        check("cut groups", lambda w, x=one: op("mul_mat", rows(w, 3, 21), put(x)), one @ flat[3:24].T)
        columns = narrow @ exact[0, :, 32:].T
        check("columns", lambda w, x=narrow: op("mul_mat", rows(w, 0, ROWS, 32, 64), put(x)), columns)
        ids = np.array([random.permutation(MATRICES)[:2] for _ in range(tokens)], "i")
        for slots in (1, 2):
            routed = random.normal(size=(tokens, slots, COLS)).astype("f")
            expected = (exact[ids] @ routed[..., None])[..., 0]
            check("experts", lambda w, x=routed, ids=ids: op("mul_mat_id", w, put(x), put(ids)), expected)
    many = random.normal(size=(MATRICES, 200, COLS)).astype("f")
    check("split tokens", lambda w: op("mul_mat", w, put(many)), many @ exact.swapaxes(1, 2), threads=4)
    ids = np.array([100, 3], "i")
    check("rows", lambda w: op("get_rows", rows(w, 0, len(flat)), put(ids)), flat[ids])
    check("cast", lambda w: op("cast", w, F32), exact)

    w, copy = load_weights(stored), np.zeros_like(stored)
    call("backend_tensor_get", w, copy.ctypes.data, 0, copy.size)
    assert (copy == stored).all()

    def rewritten(w):
        call("backend_tensor_set", w, bytes(ROW), ROW, ROW)
        return op("mul_mat", rows(w, 0, ROWS), put(one))

    check("rewritten", rewritten, one @ exact[0].T * (np.arange(ROWS) != 1))


if __name__ == "__main__":
    ggml = ctypes.CDLL(sys.argv[1])
    call("cpu_init")
    if sys.argv[3:]:  # pose as another version
        ctypes.c_int32.from_address(call("backend_cpu_reg")).value = int(sys.argv[3])
    if sys.argv[2:]:
        ctypes.CDLL(sys.argv[2]).ggml_backend_init()
    check_operations()
