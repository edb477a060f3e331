"""Formats that nobody has described before give right numbers on every target."""

import os

import numpy as np
import pytest

from random_formats import RandomFormat
from remote_weights import RemoteWeights
from rowloom.codegen import build
from rowloom.codegen.library.checking import first_fault
from rowloom.codegen.library.layouts import faster_layouts
from rowloom.codegen.library.user_formats import define, forget_format
from rowloom.runtime import Kernels
from rowloom.schedules.formats.definition import defined_weights
from rowloom.schedules.formats.random_weights import random_weights
from rowloom.schedules.targets import TARGETS
from unusual_formats import UNUSUAL

# ROWLOOM_TEST_SEEDS=40 draws more than these.
SEEDS = range(int(os.environ.get("ROWLOOM_TEST_SEEDS", 0))) or (7, 19, 24, 34, 35)
DRAWN = [RandomFormat(seed) for seed in SEEDS]
ROWS = 48


@pytest.fixture(scope="module")
def defined():
    names = define(drawn.format for drawn in DRAWN)
    yield tuple(names)
    for name in names:
        forget_format(name)


def assert_close(found, expected, magnitude):
    assert (np.abs(found - expected) <= 2e-6 * magnitude).all()


def test_the_seeds_cover_the_kinds_of_format():
    formats = [drawn.format for drawn in DRAWN]
    plain = [format.block_bytes for format in formats if format.rows == 1]
    assert min(plain) < 16 < max(plain) and any(size % 2 for size in plain)
    assert any(format.rows > 1 for format in formats) and any("QH" in format.fields for format in formats)
    assert any(format.scheme.bias and format.code_range[0] < 0 for format in formats)
    assert {1, 8} <= {drawn.width for drawn in DRAWN}


@pytest.mark.parametrize("seed", range(16))
def test_the_definition_gives_what_was_packed(seed):
    drawn = RandomFormat(seed)
    cols = 2 * drawn.format.columns
    data = random_weights(drawn.format, ROWS, cols, np.random.default_rng(seed))
    expected = drawn.dequantize(data, ROWS, cols)
    assert_close(defined_weights(drawn.format, data, ROWS, cols), expected, np.abs(expected).max())


@pytest.mark.parametrize("drawn", DRAWN, ids=lambda drawn: drawn.format.name)
def test_kernels_give_what_was_packed_and_round_no_weight(remote, target, defined, drawn):
    name, cols, generator = drawn.format.name, 5 * drawn.format.columns, np.random.default_rng(0)
    stored = RemoteWeights.random(remote(target, defined), name, ROWS, cols)
    expected = drawn.dequantize(stored.data, ROWS, cols)
    layouts = [stored.repack(kind.name) for kind in faster_layouts(TARGETS[target], name)]
    assert layouts or drawn.format.rows > 1
    for w in (stored, *layouts, *(layout.repack(name) for layout in layouts)):
        assert_close(w.dequantize(), expected, np.abs(expected).max())
        for tokens in (1, 2, 5, 19):
            x = generator.integers(-127, 128, (tokens, cols)).astype(np.float32)
            x[:, ::16] = 127  # so that they become bytes without rounding
            assert_close(w.matmul(x), x @ expected.T, np.abs(x).sum(axis=1).max() * np.abs(expected).max())


def test_the_corners_of_the_notation_give_what_is_defined():
    try:
        kernels = Kernels.load(build("native", UNUSUAL))
        assert [first_fault(kernels, format) for format in UNUSUAL] == [None] * len(UNUSUAL)
    finally:
        for format in UNUSUAL:
            forget_format(format.name)
