"""Each format's tensor expression, against the values that other projects give to the same bytes."""

import json
from pathlib import Path

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from tvm import s_tir, sym, te

from known_weights import SOURCES, from_peer, known_weights, seeded_bytes
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.decode import virtual
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.definition import defined_weights
from rowloom.schedules.matmul.zipping import unzipping_dots, zipping_codes
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.operands import exact_operands
from rowloom.schedules.tir.lowering import Kernel, Stage, View, compile_kernels
from rowloom.schedules.tir.tables import tabulated

DIGESTS = json.loads(Path(__file__).with_name("format_digests.json").read_bytes())
GENERIC, Q4_0 = TARGETS["generic"], FORMATS["Q4_0"]


@pytest.mark.parametrize(("source", "format"), [(s, name) for s, names in SOURCES.items() for name in names])
def test_matches_other_projects(source, format, request):
    for known in known_weights(source, format, request):
        data = np.ravel(known.data).view(np.uint8)
        assert known.matches(defined_weights(FORMATS[format], data, *known.values.shape))


def test_every_format_has_an_outside_reference():
    assert {name for names in SOURCES.values() for name in names} == FORMATS.keys()


@pytest.mark.parametrize("format", FORMATS)
def test_seeded_bytes_give_the_pinned_values(format):
    """The digests were taken while the other projects agreed. Every target's decoder must give them too."""
    values = defined_weights(FORMATS[format], seeded_bytes(format), 48, 768) + np.float32(0)  # no -0.0
    assert xxhash.xxh3_64_hexdigest(values.tobytes()) == DIGESTS[format]


@pytest.mark.parametrize("format", ["F8_E4M3", "NVFP4"])
def test_every_8_bit_float_is_llama_cpps(format):
    rows = np.arange(256, dtype=np.uint8).repeat(tensor_type(format).row_bytes(64)).reshape(256, -1)
    rows[:, 4:] |= 0x11  # no code is zero
    expected = from_peer("llama.cpp", format, rows, 64)
    assert np.array_equal(defined_weights(FORMATS[format], rows, 256, 64), expected, equal_nan=True)


def test_the_container_knows_the_sizes_that_the_descriptions_give():
    for name, format in FORMATS.items():
        kind = tensor_type(name)
        assert (kind.interleave, kind.header_bytes * format.rows) == (format.rows, format.header_bytes)
        assert kind.block_bytes * format.rows * format.columns == format.block_bytes * kind.block_columns


@settings(max_examples=25)
@given(arrays(np.int64, array_shapes(max_dims=2, max_side=7), elements=st.integers(-2, 2)), st.booleans())
def test_a_table_becomes_an_expression_of_the_same_values(table, regular):
    table = np.indices(table.shape).sum(axis=0) * 3 + (table > 1) if regular else table
    for at in np.ndindex(table.shape):
        assert int(sym.Analyzer().simplify(tabulated(table, at))) == table[at]


def compile_copy(views, expand=None):
    x = te.placeholder((4,), "float32", "x")
    function = s_tir.Schedule(te.create_prim_func([x, te.compute((4,), lambda i: x[i], "renamed")])).mod[
        "main"
    ]
    kernel = Kernel("copy", "const float *x, float *y, float *z", [Stage(function, views, expand)])
    return compile_kernels({"copy": kernel}, GENERIC.llvm_options("x86_64-unknown-linux-gnu"))


@pytest.mark.parametrize(
    ("views", "expand", "message"),
    [
        ({}, None, "renamed has no view"),
        ({"renamed": View("y"), "source": View("z", 1)}, None, "no view of the pointer z"),
        ({"renamed": View("y")}, zipping_codes, "no store to codes"),
        ({"renamed": View("y")}, lambda body, _: unzipping_dots(body, 2), "dots_local"),
        (
            {"renamed": View("y")},
            virtual.decoding(GENERIC, Q4_0, exact_operands(GENERIC, Q4_0)),
            "named codes",
        ),
    ],
)
def test_a_rewrite_fails_when_it_finds_no_buffer_of_its_name(views, expand, message):
    assert compile_copy({"renamed": View("y")})
    with pytest.raises(LookupError, match=message):
        compile_copy(views, expand)
