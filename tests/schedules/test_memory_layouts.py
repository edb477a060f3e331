"""The layouts that formats get in memory, and the products of few tokens on them."""

import numpy as np
import pytest

from remote_weights import RemoteWeights
from rowloom.codegen.library.layouts import faster_layouts, layout_for
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS

ROWS, COLS = 48, 768  # three groups of rows, so the last tile of a kernel that takes two is partial


@pytest.fixture
def stored(remote, target, format):
    return RemoteWeights.random(remote(target), format, ROWS, COLS)


@pytest.fixture
def fastest(stored, target, format):
    return (
        stored.repack(layout_for(TARGETS[target], format, ROWS, COLS), threads=2)
        if faster_layouts(TARGETS[target], format)
        else stored
    )


def test_the_fastest_layout_is_lossless_and_of_the_same_size(stored, fastest, format):
    assert stored.library.call("rowloom_fastest_layout", stored.type.id, ROWS, COLS) == fastest.type.id
    assert fastest.type.row_bytes(COLS) == stored.type.row_bytes(COLS)
    values = stored.dequantize()
    assert np.array_equal(fastest.dequantize(), values)
    assert np.array_equal(fastest.get_rows([47, 0, 21]), values[[47, 0, 21]])
    if fastest is not stored:
        assert np.array_equal(fastest.repack(format).data, stored.data)


def test_a_token_has_the_same_bits_alone_or_among_16_in_any_layout(stored, fastest):
    x = np.random.default_rng(0).standard_normal((16, COLS), np.float32)
    together = stored.matmul(x)
    assert np.array_equal(stored.matmul(x[9:10]), together[9:10])
    for tokens in (1, 2, 3, 4, 5, 11, 16):
        assert np.array_equal(fastest.matmul(x[-tokens:]), together[-tokens:])


def test_rows_that_fill_no_wide_group_take_the_interleaved_twin(kernels):
    if not kernels.supports("Q4_K"):
        pytest.skip("left out by --formats")
    answers = [kernels.library.rowloom_fastest_layout(tensor_type("Q4_K").id, rows, 256) for rows in (12, 13)]
    assert answers == [tensor_type("Q4_K_R4").id, tensor_type("Q4_K").id]


@pytest.mark.parametrize(("name", "width"), [("Q2_K", 2), ("Q3_K", 3), ("Q4_K", 4), ("Q5_0", 5), ("Q6_K", 6)])
def test_as_many_codes_as_fit_lie_whole_in_their_own_byte(name, width):
    """A unit's codes fill `width` words, each of which has room for 8 // width steps."""
    layout, whole = FORMATS[f"{name}_W16"], 0
    for column in range(32):
        stored = [min(bit) for bit in layout.locate("q", column).bits]
        assert {bit // 8 % 4 for bit in stored} == {column % 4}
        whole += stored == list(range(stored[0], stored[0] + width))
    assert whole == 4 * width * (8 // width)
