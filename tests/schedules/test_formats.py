"""Every format on every target, against its definition, ik_llama.cpp's vectors and float64 products."""

import json
from dataclasses import asdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from known_weights import IN_VECTORS, from_vectors
from remote_weights import RemoteWeights, assert_product, whole_activations
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.definition import defined_weights
from rowloom.schedules.formats.random_weights import float_places
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.settings import Hardware, default_matmul_tiles
from rowloom.schedules.tiles.space import matmul_space

# Of the values that each format's definition gives to seeded bytes.
DIGESTS = json.loads(Path(__file__).with_name("format_digests.json").read_bytes())


@pytest.fixture
def library(remote, target, format):
    return remote(target)


@pytest.mark.parametrize("format", IN_VECTORS, indirect=True)
def test_matches_the_vectors_and_repacks_to_them(library, format, vectors):
    generator, base = np.random.default_rng(0), tensor_type(format).base
    for index, known in enumerate(from_vectors(format, vectors)):
        w = RemoteWeights(library, format, known.data, *known.values.shape)
        own = w.dequantize()
        assert known.matches(own)
        for tokens in (1, 5, 37):
            x = generator.standard_normal((tokens, w.cols), np.float32) / 64
            assert_product(w.matmul(x), x, own, format)
        if base:
            twin = RemoteWeights(library, base, list(from_vectors(base, vectors))[index].data, w.rows, w.cols)
            assert np.array_equal(twin.repack(format).data, w.data)
            assert np.array_equal(w.repack(base).data, twin.data)


@pytest.mark.parametrize("format", ["F8_E4M3", "NVFP4", "MXFP4"], indirect=True)
def test_every_8_bit_float_is_decoded_as_defined(library, format):
    rows = np.arange(256, dtype=np.uint8).repeat(tensor_type(format).row_bytes(64)).reshape(256, -1)
    rows[:, 4:] |= 0x11  # no code is zero
    found = RemoteWeights(library, format, rows, 256, 64).dequantize()
    assert np.array_equal(found, defined_weights(FORMATS[format], rows, 256, 64), equal_nan=True)


def test_seeded_bytes_give_the_pinned_values(library, format):
    values = RemoteWeights.random(library, format, 48, 768).dequantize() + np.float32(0)  # no negative zeros
    assert xxhash.xxh3_64_hexdigest(values.tobytes()) == DIGESTS[format]


def test_any_shape(library, format):
    kind = tensor_type(format)

    @settings(max_examples=6)
    @given(st.integers(1, 70), st.integers(1, 704), st.integers(1, 40), st.integers(1, 5))
    def check(rows, cols, tokens, threads):
        library.clear()
        rows, cols = rows + -rows % kind.interleave, cols + -cols % kind.block_columns
        w, generator = RemoteWeights.random(library, format, rows, cols), np.random.default_rng(rows)
        values, x = w.dequantize(threads), generator.standard_normal((tokens, cols), np.float32)
        assert_product(w.matmul(x, threads), x, values, format)
        ids = generator.integers(rows, size=3)
        assert np.array_equal(w.get_rows(ids), values[ids])
        if kind.base:
            twin = w.repack(kind.base, threads)
            assert np.array_equal(twin.dequantize(), values)
            assert np.array_equal(twin.repack(format, threads).data, w.data)

    check()


def test_few_tokens_round_nothing_but_the_activations(library, format):
    w = RemoteWeights.random(library, format, 48, 512)
    values = w.dequantize().astype(np.float64)
    for tokens in range(1, 9):
        x = whole_activations(np.random.default_rng(tokens), tokens, 512)
        assert (np.abs(w.matmul(x) - x @ values.T) <= 1e-6 * np.abs(x) @ np.abs(values).T).all()


def test_every_token_count_with_a_partial_row_tile(library, format):
    kind = tensor_type(format)
    w = RemoteWeights.random(library, format, 13 if kind.interleave == 1 else kind.interleave, 256)
    values, x = w.dequantize(), np.random.default_rng(0).standard_normal((33, 256), np.float32)
    for tokens in range(1, 34):
        assert_product(w.matmul(x[:tokens]), x[:tokens], values, format)


def test_column_tails_and_several_panels(library, format):
    block = tensor_type(format).block_columns
    for cols in [n for n in (32, 96, 576, 704, 2304, 2338) if n % block == 0]:
        w = RemoteWeights.random(library, format, 16, cols)
        for tokens in (2, 19):
            x = np.random.default_rng(cols).standard_normal((tokens, cols), np.float32)
            assert_product(w.matmul(x), x, w.dequantize(), format)


@pytest.mark.parametrize("tokens", [1, 19])
def test_any_thread_count_gives_the_same_bits(library, format, tokens):
    w = RemoteWeights.random(library, format, 64, 256)
    x = np.random.default_rng(0).standard_normal((tokens, 256), np.float32)
    alone = w.matmul(x)
    for threads in (3, 26, 48):
        assert np.array_equal(w.matmul(x, threads), alone)


def uniform_weights(library, format, byte, scale_bits):
    """Every byte is `byte`, but for the floating-point fields, which each hold `scale_bits[their kind]`."""
    description = FORMATS[format]
    group = np.full(description.header_bytes + description.block_bytes, byte, np.uint8)
    stored = np.unpackbits(group, bitorder="little")
    for place in float_places(description):
        for position, (bit,) in enumerate(place.bits):
            stored[8 * description.header_bytes + bit] = scale_bits[place.kind] >> position & 1
    header, block = np.split(np.packbits(stored, bitorder="little"), [description.header_bytes])
    data = np.tile(np.hstack([header, np.tile(block, 256 // description.columns)]), 16 // description.rows)
    return RemoteWeights(library, format, data, 16, 256)


ONE = {"f16": 0x3C00, "bf16": 0x3F80, "f32": 0x3F800000, "e8": 128, "e4m3": 0x38, "ue4m3": 0x38}


@pytest.mark.parametrize("tokens", [2, 19])
def test_extremes_do_not_saturate(library, format, tokens):
    x = np.resize([3008.0, -3008.0], (tokens, 1)).repeat(256, axis=1)
    for byte in (0x00, 0x7F, 0x80, 0xFF):
        w = uniform_weights(library, format, byte, ONE)
        values = w.dequantize().astype(np.float64)
        # Saturation would cost far more than the rounding of weights to bytes that many tokens allow.
        slack = np.abs(values).max() * (0.07 if tokens > 8 else 1e-5)
        assert np.abs(w.matmul(x) - x @ values.T).max() <= 256 * 3008 * slack + 1e-3


@pytest.mark.parametrize("tokens", [2, 19])
def test_zero_and_subnormal_blocks_give_zeros(library, format, tokens):
    x = np.random.default_rng(0).standard_normal((tokens, 256), np.float32)
    w = RemoteWeights.random(library, format, 16, 256)
    assert not w.matmul(0 * x).any()
    assert np.abs(w.matmul(x * np.float32(1e-40))).max() < 1e-30
    assert np.abs(uniform_weights(library, format, 0x5A, dict.fromkeys(ONE, 0)).matmul(x)).max() < 1e-30
    tiny = uniform_weights(library, format, 0x5A, dict.fromkeys(ONE, 1))
    assert (
        np.abs(tiny.matmul(x)).max()
        <= 2 * np.abs(x).sum(axis=1).max() * np.abs(tiny.dequantize()).max() + 1e-30
    )


@pytest.mark.parametrize("tokens", [2, 19])
def test_a_nan_spoils_its_own_token_only(library, format, tokens):
    x = np.ones((tokens, 256), np.float32)
    x[1, 77] = np.nan
    y = RemoteWeights.random(library, format, 16, 256).matmul(x)
    assert np.isnan(y[1]).all()
    assert np.isfinite(np.delete(y, 1, axis=0)).all()


def test_default_tiles_are_among_those_that_a_record_may_hold(target):
    for description, hardware in product(FORMATS.values(), (Hardware(1 << 18), Hardware(1 << 21, True))):
        tiles = asdict(default_matmul_tiles(TARGETS[target], description, hardware))
        assert all(
            tiles[name] in values for name, values in matmul_space(TARGETS[target], description).items()
        )
