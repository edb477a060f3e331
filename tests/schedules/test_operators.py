"""The vector operators of every target, against NumPy in float64."""

import numpy as np
import pytest

from rowloom.runtime.native.abi import Weights
from rowloom.runtime.native.operators import Operators
from single_operation import SingleOperation

# Around every width that a loop has.
LENGTHS = [1, 2, 3, 4, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 80, 127, 129, 130, 576, 4099]
ERROR_NULL, ERROR_SHAPE = 3, 4


def normal(n, spread=3):
    return np.random.default_rng(n).normal(0, spread, n).astype(np.float32)


def apply(library, name, x, *between, dtype=np.float32):
    """Call a function on memory with no more than natural alignment, and see that it writes only y."""
    padded = library.put(np.full(len(x) + 65, 7, dtype))
    y = padded[1 : len(x) + 1]
    assert library.call(f"rowloom_{name}", library.put(np.append(x[:1], x))[1:], *between, y, len(x)) == 0
    assert padded[0] == 7 and (padded[len(x) + 1 :] == 7).all()
    return y


def softmax(x):
    powers = np.exp(x.astype(float) - x.max())
    return powers / powers.sum()


def test_exp_is_within_2_ulp_down_to_subnormals(library):
    spread = np.arange(0, 2**32, 40009, dtype=np.int64).astype(np.uint32).view(np.float32)
    x = np.append(
        spread[(spread > -110) & (spread < 88.72)], np.linspace(-105, 88.72, 100_000, dtype=np.float32)
    )
    exact = np.exp(x.astype(float))
    assert (abs(apply(library, "exp", x) - exact) / np.spacing(exact.astype(np.float32))).max() <= 2


@pytest.mark.parametrize("n", [1, 16])
def test_exp_at_its_limits(library, n):
    def exp(x):
        return apply(library, "exp", np.full(n, x, np.float32))

    last_finite = np.float32(88.72283)
    assert np.isfinite(exp(last_finite)).all()
    for x in (np.nextafter(last_finite, np.float32(89)), 1000, 3e38, np.inf):
        assert (exp(x) == np.inf).all()
    for x in (-104, -1000, -3e38, -np.inf):
        assert (exp(x) == 0).all()
    assert (exp(-103.5) == np.float32(2**-149)).all()
    assert (exp(0) == 1).all() and (exp(-0.0) == 1).all()
    assert np.isnan(exp(np.nan)).all() and np.isnan(exp(-np.nan)).all()


def test_silu(library):
    x = np.append(normal(999, 10), np.float32([0, 1e-40, 3e38, -3e38, 100, -100]))
    exact = x * np.exp(-np.logaddexp(0, -x.astype(float)))
    np.testing.assert_allclose(apply(library, "silu", x), exact, rtol=4e-7, atol=1e-36)
    limits = apply(library, "silu", np.float32([np.inf, -np.inf, np.nan] * 7))
    np.testing.assert_array_equal(limits, [np.inf, 0, np.nan] * 7)


@pytest.mark.parametrize("name", ["exp", "silu"])
def test_an_element_gets_the_same_bits_in_a_vector_and_in_the_tail(library, name):
    x = normal(192)
    tails = [apply(library, name, piece) for piece in np.split(x, 64)]
    np.testing.assert_array_equal(np.concatenate(tails), apply(library, name, x))


def test_softmax(library):
    for n in [*LENGTHS, 151_936]:
        x = normal(n) - 500
        np.testing.assert_allclose(apply(library, "softmax", x), softmax(x), rtol=2e-5 if n > 5000 else 2e-6)
    masked = np.float32([-np.inf, 3e38, -3e38, 3e38] * 5)
    np.testing.assert_allclose(apply(library, "softmax", masked), [0, 0.1, 0, 0.1] * 5, rtol=1e-6)
    assert np.isnan(apply(library, "softmax", np.float32([1, np.nan, 2] * 7))).all()


def test_rms_norm(library):
    for n in LENGTHS:
        x, weight = normal(n), normal(n + 1)[:n]
        exact = x / np.sqrt(np.mean(x.astype(float) ** 2) + 0.5) * weight
        np.testing.assert_allclose(apply(library, "rms_norm", x, library.put(weight), 0.5), exact, rtol=1e-6)
    assert not apply(library, "rms_norm", np.zeros(33, np.float32), library.put(normal(33)), 1e-6).any()


@pytest.mark.parametrize("name", ["exp", "silu", "softmax", "rms_norm"])
def test_the_output_may_be_the_input(library, name):
    x = library.put(normal(333))
    between = [library.put(normal(334)), 1e-5] if name == "rms_norm" else []
    apart = apply(library, name, x, *between)
    assert library.call(f"rowloom_{name}", x, *between, x, len(x)) == 0
    np.testing.assert_array_equal(x, apart)


def test_f32_to_bf16_rounds_to_nearest_even(library):
    upper = np.repeat(np.arange(1 << 16, dtype=np.uint32), 6)[:-1]
    lower = np.resize(np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]), len(upper))
    x = (upper << 16 | lower).view(np.float32)
    y = apply(library, "f32_to_bf16", x, dtype=np.uint16)
    nearest = upper + ((lower > 0x8000) | (lower == 0x8000) & (upper % 2 == 1))
    np.testing.assert_array_equal(y[~np.isnan(x)], nearest[~np.isnan(x)])
    assert (y[np.isnan(x)] & 0x7FFF > 0x7F80).all()


@pytest.mark.parametrize("kind", ["f32", "bf16"])
def test_dot(library, kind):
    result = library.zeros(1, np.float32)
    for n in [0, *LENGTHS]:
        sides = normal(2 * n + 2).reshape(2, -1)
        stored = sides
        if kind == "bf16":
            stored = (sides.view(np.uint32) >> 16).astype(np.uint16)
            sides = (stored.astype(np.uint32) << 16).view(np.float32)
        assert (
            library.call(f"rowloom_dot_{kind}", *(library.put(side)[1:] for side in stored), n, result) == 0
        )
        products = sides[0, 1:].astype(float) * sides[1, 1:]
        assert abs(result[0] - products.sum()) <= 3e-7 * abs(products).sum()


def run(library, name, width=None, dtype=np.float32, **arguments):
    """A per-token operator's result for one token."""
    rows = {key: library.put(x[None]) if isinstance(x, np.ndarray) else x for key, x in arguments.items()}
    y = library.zeros((1, width or len(next(iter(arguments.values())))), dtype)
    SingleOperation(library, name, y=y, **rows).run(1)
    return y[0]


def sigmoid(x):
    return (1 + np.tanh(x.astype(float) / 2)) / 2


@pytest.mark.parametrize("n", [99, 40000])
def test_soft_cap(library, n):
    x = np.append(normal(n, 40), np.float32([np.inf, -np.inf, 0]))
    np.testing.assert_allclose(run(library, "soft_cap", x=x, cap=30), 30 * np.tanh(x / 30.0), atol=1e-5)


GATES = {
    "multiply": lambda gate, up: gate * up,
    "silu_gate": lambda gate, up: gate * sigmoid(gate) * up,
    "gelu_gate": lambda gate, up: gate * sigmoid(np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3)) * up,
    "clamped_gate": lambda gate, up: (
        gate.clip(max=7) * sigmoid(1.702 * gate.clip(max=7)) * (up.clip(-7, 7) + 1)
    ),
}


@pytest.mark.parametrize("name", GATES)
def test_gates_alone_and_as_epilogues(library, name):
    """Two halves of an identity matrix pass the gate's inputs on unchanged."""
    n, declaration = 50, Operators(library.manifest)[name]
    x, y = library.put(normal(2 * n, 6)[None]), library.zeros((1, n), np.float32)
    halves = np.split(library.put(np.eye(2 * n, dtype=np.float32)), 2)
    w = [Weights(0, half.ctypes.data, n, 2 * n) for half in halves]
    SingleOperation(library, "project", x=x, y=[y, y], w=w, count=2, gated=True, gate=declaration.kind).run(1)
    np.testing.assert_allclose(y[0], GATES[name](*np.split(x[0].astype(float), 2)), rtol=2e-6, atol=1e-6)
    inputs = dict(zip(declaration.fields, np.split(x[0], 2), strict=False))
    assert np.array_equal(run(library, name, **inputs), y[0])


def test_sigmoid_and_scaling(library):
    x = np.append(normal(70, 9), np.float32([np.inf, -np.inf]))
    np.testing.assert_allclose(run(library, "sigmoid", x=x), sigmoid(x), rtol=1e-6, atol=1e-12)
    assert np.array_equal(run(library, "scale_by", x=x, factor=np.float32([3])), 3 * x)


@pytest.mark.parametrize(("experts", "used"), [(1, 1), (5, 5), (32, 4), (131, 8), (256, 20)])
def test_routing(library, experts, used):
    scores = normal(experts).round() + np.float32(0)  # with ties, and no negative zero
    ids = run(library, "top_k", used, np.int32, scores=scores)
    assert ids.tolist() == np.argsort(-scores, kind="stable")[:used].tolist()
    assert np.array_equal(run(library, "take", indices=ids, values=scores), scores[ids])

    scores[::2], scores[1::3] = np.nan, -np.nan
    ids = run(library, "top_k", used, np.int32, scores=scores)
    assert len(set(ids.tolist()) & set(range(experts))) == used


def test_weighted_sum(library):
    start, parts, weights = normal(37), normal(3 * 37), normal(3)
    y = run(library, "weighted_sum", start=start, parts=parts, weights=weights)
    np.testing.assert_allclose(y, start + weights.astype(float) @ parts.reshape(3, 37), atol=1e-5)


def test_bad_arguments_are_refused(library):
    x = library.zeros(4, np.float32)
    pointers = {
        "exp": 2,
        "silu": 2,
        "softmax": 2,
        "f32_to_bf16": 2,
        "rms_norm": 3,
        "dot_f32": 2,
        "dot_bf16": 2,
    }
    for name, count in pointers.items():
        name, after = f"rowloom_{name}", [x] if name.startswith("dot") else []
        assert library.call(name, *[x] * count, -1, *after) == ERROR_SHAPE
        assert library.call(name, *[0] * count, 0, *after) == 0
        for missing in range(count):
            assert (
                library.call(name, *(0 if i == missing else x for i in range(count)), 4, *after) == ERROR_NULL
            )
        if after:
            assert library.call(name, x, x, 4, 0) == ERROR_NULL
