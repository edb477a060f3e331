"""Operations on float rows, against NumPy in double precision: ggml_elementwise.py LIBRARY"""

import sys

import numpy as np
from ggml_calls import Context, Ggml, assert_close

random = np.random.default_rng(0)
ggml = Ggml(sys.argv[1])
context = Context(ggml)
put = context.put


def floats(*shape):
    return random.normal(0, 4, shape).astype("f")


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype("d")))


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x.astype("d") ** 3))) / 2


def clamped(gate, up, limit):
    gate = np.minimum(gate, limit)
    return gate * sigmoid(1.702 * gate) * (np.clip(up, -limit, limit) + 1)


def check(name, node, expected, taken=True):
    assert_close(context.compute(node), expected, 1e-5, name)
    assert ggml.was_taken(node) == taken, name


for shape in [(1, 1, 1, 1), (1, 1, 1, 100), (2, 6, 5, 37)]:
    a, b = floats(*shape), floats(*shape)
    both = np.concatenate([a, b], axis=-1)
    for other in (b, b[:1, :, :1].copy(), b[:, :3].copy()):
        repeated = np.tile(other, np.array(shape) // other.shape)
        check("add", context.add(put(a), put(other)), a + repeated)
        check("multiply in place", context.mul_inplace(put(a), put(other)), a * repeated)
    check("scale rows", context.mul(put(a), put(b[..., :1])), a * b[..., :1])
    check("permuted", context.add(put(a), context.permute(put(b.swapaxes(1, 2)), 0, 2, 1, 3)), a + b)
    check("silu", context.silu(put(a)), a * sigmoid(a))
    check("sigmoid", context.sigmoid(put(a)), sigmoid(a))
    check("tanh", context.tanh(put(a)), np.tanh(a))
    check("small tanh", context.tanh(put(a / 1024)), np.tanh(a / 1024))
    check("gelu", context.gelu(put(a)), gelu(a))
    check("swiglu", context.swiglu_split(put(a), put(b)), a * sigmoid(a) * b)
    check("geglu of halves", context.geglu(put(both)), gelu(a) * b)
    check("swapped halves", context.swiglu_swapped(put(both)), b * sigmoid(b) * a)
    check("gpt-oss", context.swiglu_oai(put(a), put(b), 1.702, 7.0), clamped(a, b, 7))
    check("another limit", context.swiglu_oai(put(a), put(b), 1.702, 2.0), clamped(a, b, 2), taken=False)
    check("reglu", context.reglu_split(put(abs(a)), put(b)), abs(a) * b, taken=False)

a, biases, ids = floats(5, 3, 37), floats(4, 37), random.integers(0, 4, (5, 3), "i")
check("expert biases", context.add_id(put(a), put(biases), put(ids)), a + biases[ids])
square = floats(8, 8)
check("columns", context.add(put(square), context.transpose(put(square))), square + square.T, taken=False)
states, ids = floats(3, 40000), np.array([2, 0], "i")
check("long rows", context.get_rows(put(states), put(ids)), states[ids])
