"""The runtime's attention on every target, against NumPy in float64."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from attention_reference import assert_close, channel_factors
from paged_layer import NEOX, Layer, Shape, Threaded


@pytest.mark.parametrize(
    "shape",
    [
        Shape(9, 3, 64, 64),
        Shape(7, 1, 128, 128, NEOX, normed=True),
        Shape(2, 1, 256, 256, NEOX, window=20, normed=True, normalize_values=True),
        Shape(2, 2, 80, 32, NEOX, soft_cap=2.0),
        Shape(5, 1, 96, 70, query_factors=True),
        Shape(4, 2, 16, window=1, sinks=True),
        Shape(3, 1, 22, 22, sinks=True, normalize_values=True),
        Shape(1, 1, 512, 128),
    ],
    ids=lambda shape: f"{shape.heads}x{shape.head_size}",
)
def test_layers_of_every_shape(library, shape):
    layer = Layer(library, shape, 72)
    assert_close(layer.run(1, 2, 3, 4, 5, 55, 1, 1), layer.expected())


@pytest.mark.parametrize("window", [0, 2, 256, 300])
def test_a_token_has_the_same_bits_in_any_batch(library, window):
    layer = Layer(library, Shape(2, 1, 16, 16, window=window), 600)
    layer.k[..., 5] *= 100  # so that channel scales matter
    whole = layer.run(600)
    assert_close(whole[-100:], layer.expected(100), 0.05)
    layer.pages[:] = 255
    assert_array_equal(layer.run(1, 1, 1, 1, 251, 1, 1, 1, 2, 245, 16, 77, 1, 1), whole)


def test_more_pages_than_partitions(library):
    layer = Layer(library, Shape(64, 64, 16, window=600), 1100)
    layer.step((0, 0, 1100, 2))
    assert_close(layer.y[-2:], layer.expected(2))
    assert not layer.y[:-2].any()


def test_a_layer_may_read_what_another_stored(library):
    layer = Layer(library, Shape(4, 2, 32, 32), 300)
    layer.step((0, 0, 300, 0))
    stored = layer.pages.copy()
    layer.step((0, 0, 300, 50), stores=False)
    assert_close(layer.y[-50:], layer.expected(50))
    assert_array_equal(layer.pages, stored)


@pytest.mark.parametrize("factor", [2.0**10, 2.0**-10, 1e6])
@pytest.mark.parametrize("name", ["k", "v"])
def test_a_few_channels_may_dwarf_the_rest_or_be_dwarfed(library, name, factor):
    """The model computes the same function, as the queries or the next matrix undo the factor."""
    layer = Layer(library, Shape(1, 1, 64), 290)
    expected, factors = layer.expected(), channel_factors(64, factor)
    getattr(layer, name)[:] *= factors
    if name == "k":
        layer.q /= factors
    y = layer.run(1, 288, 1)
    assert_close(y / factors if name == "v" else y, expected, 6e-3)


@pytest.mark.parametrize("query_bias", [0, 30])
def test_keys_with_huge_biases_are_as_precise_as_in_f16(library, query_bias):
    layer = Layer(library, Shape(2, 1, 64), 60)
    layer.k[..., :4] += 200
    layer.q[..., :4] += query_bias
    y, expected = layer.run(60), layer.expected()
    layer.k[:] = layer.k.astype(np.float16)
    assert np.linalg.norm(y - expected) < np.linalg.norm(layer.expected() - expected)


def test_one_odd_token_does_not_spoil_its_page(library):
    layer = Layer(library, Shape(1, 1, 64, window=8), 40)
    layer.k[0, 0, 7] = layer.v[0, 0, 7] = 1e5
    assert_close(layer.run(40)[8:], layer.expected(32))


def test_sums_do_not_overflow_when_all_codes_agree(library):
    layer = Layer(library, Shape(1, 1, 64), 300)
    layer.q[:], layer.k[:], layer.v[:] = 50, -50, 3e6
    assert_close(layer.run(300), layer.expected())


def test_heads_of_zeros_and_subnormals(library):
    layer = Layer(library, Shape(2, 2, 32, 32), 40)
    layer.q[::3] = layer.k[::2] = layer.v[:, 0] = layer.v[::5, 1] = 0
    layer.k[1::4] = 1e-42
    assert_close(layer.run(39, 1), layer.expected())


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("token", [2, 8])
def test_nan_shows_in_its_token_and_in_no_earlier_one(library, name, token):
    layer = Layer(library, Shape(1, 1, 32, 32), 9)
    getattr(layer, name)[token, 0, 5] = np.nan
    y = layer.run(9)
    assert np.isfinite(y[:token]).all() and np.isnan(y[token]).any()


@pytest.mark.parametrize("kept", [245, 258])
def test_a_rewound_cache_leaks_nothing(library, kept):
    layer = Layer(library, Shape(2, 1, 32, 32), 300)
    clean = layer.run(kept + 23)[kept:]
    inputs = layer.k.copy(), layer.v.copy()
    layer.k[kept:, :, 3], layer.v[kept::2], layer.v[kept + 1 :: 2] = 1e15, np.nan, np.inf
    layer.run(40, position=kept)
    layer.k[:], layer.v[:] = inputs
    assert_array_equal(layer.run(2, 1, 20, position=kept), clean)


def test_a_page_is_touched_only_as_far_as_it_is_used(library):
    layer = Layer(library, Shape(1, 1, 64), 256)
    layer.run(20, 1)
    assert (layer.pages == 255).mean() > 0.8


@pytest.mark.parametrize(
    "shape", [Shape(9, 3, 32, 32), Shape(32, 32, 16, window=700, sinks=True)], ids=["grouped", "window"]
)
def test_neither_threads_nor_other_sequences_change_a_bit(kernels, shape):
    starts = [1278, 0, 700]
    with Threaded(kernels, 1) as library:
        layer = Layer(library, shape, 1300, 3, Threaded.pool_with)
        for sequence, start in enumerate(starts):
            layer.step((sequence, 0, start + 22, 22))
        alone = layer.y.copy()
    for threads in (2, 3, 26):
        with Threaded(kernels, threads) as library:
            layer = Layer(library, shape, 1300, 3, Threaded.pool_with)
            layer.step((0, 0, starts[0], 0), (2, 0, starts[2], 0))
            positions = np.array(starts)
            for counts in [(1, 1, 1), (16, 2, 1), (1, 16, 4), (4, 3, 16)]:
                layer.step(*zip(range(3), positions, counts, counts, strict=True))
                positions += counts
            assert_array_equal(layer.y, alone)


@pytest.mark.parametrize("held", [2, 37])
def test_a_copied_page_goes_on_as_its_original(library, held):
    layer = Layer(library, Shape(4, 2, 32, 32), 50, sequences=2)
    layer.v[..., 5] *= 1000
    for rows in (layer.q, layer.k, layer.v):
        rows[50:] = rows[:50]
    whole = layer.run(50)
    library.call("rowloom_kv_page_copy", 2, 32, layer.pages[0, 0], layer.pages[1, 0], held)
    assert_array_equal(layer.run(50 - held, position=held, sequence=1), whole[held:])
