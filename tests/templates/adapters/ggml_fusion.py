"""Runs of nodes that the adapter computes as one, against NumPy: ggml_fusion.py LIBRARY"""

import ctypes
import itertools
import sys

import gguf
import numpy as np
from ggml_calls import Q8_0, Context, Ggml, assert_close

EXPERTS, SLOTS, ROWS, COLS = 4, 3, 96, 64
ROUNDING = 0.03

random = np.random.default_rng(0)
ggml = Ggml(sys.argv[1])
context = Context(ggml, 256 << 20)
put = context.put


def floats(*shape):
    return random.normal(size=shape).astype("f")


def weight(*shape):
    stored = gguf.quants.quantize(floats(*shape) / 8, Q8_0)
    return ggml.load_weight(stored), gguf.quants.dequantize(stored, Q8_0)


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def place_over(node, other):
    """As the host's allocator may, once `other` has been read."""
    data = ggml.call("get_name", node) - ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int64.from_address(data).value = ggml.call("get_data", other)


def check(name, result, expected, inner, fused=True, also=(), tolerance=ROUNDING, times=2):
    """A fused run never writes its inner nodes. Hosts compute a graph again and again."""
    ctypes.memset(ggml.call("get_data", inner), 0xFF, ggml.call("nbytes", inner))
    for _ in range(times):
        assert_close(context.compute(result, *also), expected, tolerance, name)
        assert np.isnan(context.read(inner)).all() == fused, name


def dense_product(x, tokens, rows, biased):
    (w, exact), bias = weight(rows, COLS), floats(rows)
    node = context.mul_mat(w, x)
    return (context.add(node, put(bias)), tokens @ exact.T + bias) if biased else (node, tokens @ exact.T)


def expert_product(x, tokens, rows, biased, ids, chosen):
    (w, exact), biases = weight(EXPERTS, rows, COLS), floats(EXPERTS, rows)
    node, values = context.mul_mat_id(w, x, ids), (exact[chosen] @ tokens[..., None])[..., 0]
    if biased:
        node, values = context.add_id(node, put(biases), ids), values + biases[chosen]
    return node, values * (chosen >= 0)[..., None]


def check_gates(count, biased):
    tokens = floats(count, COLS)
    x = put(tokens)
    (gate, g), (up, u) = (dense_product(x, tokens, ROWS, biased) for _ in range(2))
    check("dense", context.swiglu_split(gate, up), swiglu(g, u), gate)

    tokens = floats(count, 1, COLS)
    chosen = np.array([random.permutation(EXPERTS + 1)[:SLOTS] - 1 for _ in range(count)], "i")
    x, ids = put(tokens), put(chosen)
    (gate, g), (up, u) = (expert_product(x, tokens, ROWS, biased, ids, chosen) for _ in range(2))
    check("experts", context.swiglu_split(gate, up), swiglu(g, u), up)

    both, values = expert_product(x, tokens, 2 * ROWS, biased, ids, chosen)
    row = 2 * ROWS * 4
    halves = [context.view_3d(both, ROWS, SLOTS, count, row, SLOTS * row, start) for start in (0, row // 2)]
    check("halves", context.swiglu_split(*halves), swiglu(*np.split(values, 2, axis=-1)), both)


def check_gates_that_stay_apart():
    tokens = floats(5, COLS)
    for reason in ("read again", "an output", "over its input"):
        x = put(tokens)
        (gate, g), (up, u) = (dense_product(x, tokens, COLS, biased=False) for _ in range(2))
        result = context.swiglu_split(gate, up)
        if reason == "an output":
            ggml.call("set_output", gate)
        if reason == "over its input":
            place_over(result, x)
        also = [context.sqr(gate)] if reason == "read again" else []
        check(reason, result, swiglu(g, u), gate, fused=False, also=also, times=1)


def check_norm():
    x, weights = floats(3, 5, 100), floats(100)
    normed = x / np.sqrt((x.astype("d") ** 2).mean(-1, keepdims=True) + 0.25)
    norm = context.rms_norm(put(x), 0.25)
    result = context.mul(norm, put(weights))
    check("norm", result, normed * weights, norm, tolerance=1e-6)
    assert ggml.was_taken(result)
    check("norm read again", result, normed * weights, norm, False, [context.sqr(norm)], 1e-6)


def check_expert_sum(over_weights):
    count = 7
    parts, weights = floats(count, SLOTS, ROWS), floats(count, SLOTS, 1)
    room = put(np.resize(weights, count * ROWS))
    weighted = context.mul(put(parts), context.view_3d(room, 1, SLOTS, count, 4, 4 * SLOTS, 0))
    total, *others = (
        context.view_2d(weighted, ROWS, count, 4 * SLOTS * ROWS, 4 * ROWS * i) for i in range(SLOTS)
    )
    for slot in others:
        total = context.add(total, slot)
    if over_weights:
        place_over(total, room)
    check("expert sum", total, (parts * weights).sum(1), weighted, tolerance=1e-6, times=1)


for count, biased in itertools.product((1, 5, 40), (False, True)):
    check_gates(count, biased)
check_gates_that_stay_apart()
check_norm()
check_expert_sum(over_weights=False)
check_expert_sum(over_weights=True)
