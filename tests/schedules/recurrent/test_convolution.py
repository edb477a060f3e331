"""The causal convolution of every target, through the C API."""

import ctypes
from ctypes import c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from recurrent_reference import causal_convolution

NULL, SHAPE, THREAD = 3, 4, 6


class Layer(ctypes.Structure):
    _fields_ = [("channels", c_int64), ("taps", c_int32), ("silu", c_int32), ("weights", c_void_p)]


class Sequence(ctypes.Structure):
    _fields_ = [
        ("tokens", c_int64),
        ("x", c_void_p),
        ("x_stride", c_size_t),
        ("y", c_void_p),
        ("y_stride", c_size_t),
        ("state", c_void_p),
        ("next_state", c_void_p),
    ]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def arguments(library, x, weights, before, silu=False):
    """The layer and the sequence, and the arrays that they write. Rows have a gap of NaN between them."""
    rows, y = (
        library.put(np.pad(each, [(0, 0), (1, 0)], constant_values=np.nan)) for each in (x, x * np.nan)
    )
    state, stride = library.put(normal(*weights[1:].shape) if before is None else before), 4 + 4 * x.shape[1]
    layer = Layer(x.shape[1], len(weights), silu, library.put(weights).ctypes.data)
    source = None if before is None else state.ctypes.data
    sequence = Sequence(
        len(x), rows.ctypes.data + 4, stride, y.ctypes.data + 4, stride, source, state.ctypes.data
    )
    return layer, sequence, y, state


def status(library, layer, sequence, ith=0, nth=1):
    return library.call("rowloom_causal_convolution", *map(library.structure, (layer, sequence)), 1, ith, nth)


def convolve(library, x, weights, before, silu=False, threads=1):
    layer, sequence, y, state = arguments(library, x, weights, before, silu)
    for ith in reversed(range(threads)):
        assert status(library, layer, sequence, ith, threads) == 0
    assert np.isnan(y[:, 0]).all()
    return y[:, 1:], state


@pytest.mark.parametrize(("taps", "channels"), [(2, 1), (3, 1111), (4, 85), (8, 300)])
def test_results_and_states(library, taps, channels):
    weights = normal(taps, channels)
    for tokens in (0, 1, 2, 7, 17, 33, 70):
        x, silu = normal(tokens, channels), tokens % 2
        for before in (None, normal(taps - 1, channels)):
            y, state = convolve(library, x, weights, before, silu, threads=3)
            earlier = np.zeros((taps - 1, channels)) if before is None else before
            exact = causal_convolution(x, weights, earlier)
            np.testing.assert_allclose(y, exact / (1 + np.exp(-exact)) if silu else exact, atol=5e-6, rtol=0)
            np.testing.assert_array_equal(state, np.concatenate([earlier, x])[1 - taps :])


def test_a_token_has_the_same_bits_alone_or_among_others(library):
    x, weights, state = normal(40, 85), normal(4, 85), None
    together, _ = convolve(library, x, weights, None, silu=True)
    for token in range(len(x)):
        y, state = convolve(library, x[token : token + 1], weights, state, silu=True)
        np.testing.assert_array_equal(y[0], together[token])


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        *(("taps", count, SHAPE) for count in (1, 9)),
        *(("channels", count, SHAPE) for count in (0, 1 << 40)),
        *(("x_stride", stride, SHAPE) for stride in (16, 42, 1 << 40)),
        ("y_stride", 16, SHAPE),
        ("tokens", -1, SHAPE),
        *((pointer, None, NULL) for pointer in ("weights", "x", "y", "next_state")),
    ],
)
def test_a_bad_argument_is_refused(remote, field, value, expected):
    library = remote("generic", "F32")
    layer, sequence, y, _ = arguments(library, normal(2, 8), normal(3, 8), None)
    assert status(library, layer, sequence, 2, 2) == THREAD
    setattr(layer if hasattr(layer, field) else sequence, field, value)
    assert status(library, layer, sequence) == expected
    assert np.isnan(y).all()
