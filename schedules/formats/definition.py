"""A format's definition: a tensor expression from stored bytes to float weights, with no target in it.

It reads one weight at a time, and shares nothing but the description with the vector code of `decode`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import xor
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import te, tirx

from rowloom.schedules.formats.description import Format, Formula, Trellis, arguments
from rowloom.schedules.formats.notation import Bits
from rowloom.schedules.tir.tables import tabulated
from rowloom.schedules.tir.vectors import Expr, constant, view_as


@dataclass(frozen=True)
class _Piece:
    """Bits of a value that lie side by side in one stored byte."""

    position: int  # of the lowest, within the value
    count: int
    stored: NDArray[np.int64]  # [row, column]: the lowest one's number, from the block's start
    present: NDArray[np.bool_]  # [row, column]


def definition(format: Format) -> Any:
    """The function (stored[group, byte], weights[row, column]). A grid's rows come between the two."""
    scheme, shape = format.scheme, (te.var("rows"), te.var("cols"))
    inputs = [te.placeholder((te.var("groups"), te.var("group_bytes")), "uint8", "stored")]
    if _has_stored_grid(format):
        inputs.append(te.placeholder(scheme.grid_rows.shape, "int32", "grid"))
    quantities = {name: _quantity(format, name, inputs[0], shape) for name in format.places}

    def level(row: Expr, column: Expr) -> Expr:
        """Of a grid, counted from its lowest."""
        grid_row = quantities[scheme.code_quantities[0]][row, column]
        if isinstance(scheme.grid, Trellis):
            return _trellis_level(scheme.grid, grid_row, column)
        return inputs[1][grid_row, column % scheme.grid_width]

    def code(row: Expr, column: Expr) -> Expr:
        stored, *flag = (quantities[name][row, column] for name in scheme.code_quantities)
        index = levels[row, column] if scheme.grid else stored
        return tabulated(format.code_tables, [flag[0] if flag else 0, index])

    def weight(row: Expr, column: Expr) -> Expr:
        def number(name: str) -> Expr:
            return _number(format.locate(name, 0), quantities[name][row, column])

        def apply(formula: Formula) -> Expr:
            return formula(*map(number, arguments(formula)))

        if not scheme.code:
            return number("v")
        scaled = codes[row, column].astype("float32") * apply(scheme.scale)
        return scaled + apply(scheme.bias) if scheme.bias else scaled

    levels: Any = te.compute(shape, level, "levels") if scheme.grid else None
    codes: Any = te.compute(shape, code, "codes") if scheme.code else None
    return te.create_prim_func([*inputs, te.compute(shape, weight, "weights")])


def defined_weights(format: Format, data: NDArray[np.uint8], rows: int, cols: int) -> NDArray[np.float32]:
    """Run the definition on a matrix's bytes, as plain loops."""
    inputs: list[NDArray[Any]] = [data.reshape(rows // format.rows, -1)]
    if _has_stored_grid(format):  # as indices into the code tables
        inputs.append(np.searchsorted(format.scheme.grid_levels, format.scheme.grid_rows).astype(np.int32))
    weights = tvm.runtime.empty((rows, cols), "float32")
    _compiled(format)(*map(tvm.runtime.tensor, inputs), weights)
    return np.asarray(weights.numpy())


@cache
def _compiled(format: Format) -> Any:
    return tvm.compile(definition(format), tvm.target.Target({"kind": "llvm", "opt-level": 0}))


def _has_stored_grid(format: Format) -> bool:
    return bool(format.scheme.grid) and not isinstance(format.scheme.grid, Trellis)


def _quantity(format: Format, name: str, stored: Any, shape: Sequence[Expr]) -> Any:
    """The tensor of a quantity's bits, for each weight."""
    places = [[format.locate(name, k, r) for k in range(format.columns)] for r in range(format.rows)]
    factors = np.array([[place.factor for place in row] for row in places])

    def value(row: Expr, column: Expr) -> Expr:
        at, block = [row % format.rows, column % format.columns], column // format.columns
        terms = []
        for piece in _pieces(places):
            byte = tabulated(piece.stored // 8 + format.header_bytes, at)
            byte += tabulated((piece.stored >= 0) * format.block_bytes, at) * block  # none in the header
            found = stored[row // format.rows, byte].astype("int32") >> tabulated(piece.stored % 8, at)
            terms.append((found & tabulated(piece.present * (2**piece.count - 1), at)) << piece.position)
        whole = reduce(xor, terms)
        return whole if (factors == 1).all() else whole * tabulated(factors, at) % 256

    return te.compute(shape, value, f"bits_of_{name}")


def _pieces(places: list[list[Bits]]) -> Iterator[_Piece]:
    """The value is the XOR of these."""
    by_position = [
        [[sorted(place.bits[position]) for place in row] for row in places]
        for position in range(len(places[0][0].bits))
    ]
    for term in range(max(len(bit) for plane in by_position for row in plane for bit in row)):
        pieces: list[_Piece] = []
        for position, plane in enumerate(by_position):
            present = np.array([[term < len(bit) for bit in row] for row in plane])
            # An absent term reads the last one's byte again, which keeps the addresses regular.
            stored = np.array([[max(bit[: term + 1], default=0) for bit in row] for row in plane])
            piece = _Piece(position, 1, stored, present)
            if pieces and _continues(pieces[-1], piece):
                pieces[-1] = replace(pieces[-1], count=pieces[-1].count + 1)
            elif present.any():
                pieces.append(piece)
        yield from pieces


def _continues(piece: _Piece, bit: _Piece) -> bool:
    follows = piece.present & bit.present & (bit.stored == piece.stored + piece.count) & (bit.stored % 8 > 0)
    return bit.position == piece.position + piece.count and bool(follows.all())


def _number(place: Bits, value: Expr) -> Expr:
    """What the bits of a scale, a bias or a float weight stand for."""
    if place.table:
        return tabulated(np.array(place.table), [value]).astype("float32")
    if place.kind in ("f32", "bf16"):
        return view_as("float32", value << 32 - len(place.bits))
    if place.kind == "f16":
        return _small_float(value, 5, 10, tirx.const(np.inf, "float32"))
    if place.kind == "e4m3":
        return tirx.Select(value % 128 == 127, tirx.const(np.nan, "float32"), _small_float(value, 4, 3))
    if place.kind == "ue4m3":
        return tirx.Select(value == 127, tirx.const(0, "float32"), _small_float(value % 128, 4, 3))
    if place.kind == "e8":
        return _power_of_two(value // 2 - 64) * _power_of_two((value + 1) // 2 - 64)
    sign = place.is_signed << len(place.bits) - 1
    return (value - 2 * (value & sign) if sign else value).astype("float32")


def _power_of_two(exponent: Expr) -> Expr:
    return view_as("float32", (exponent + 127) << 23)


def _small_float(value: Expr, exponent_bits: int, mantissa_bits: int, infinity: Expr = None) -> Expr:
    """IEEE's layout. With `infinity`, the largest exponent stands for it and for NaN."""
    exponent, mantissa = (value >> mantissa_bits) % 2**exponent_bits, value % 2**mantissa_bits
    significand = (mantissa + tirx.min(exponent, 1) * 2**mantissa_bits).astype("float32")
    bias = 2 ** (exponent_bits - 1) - 1
    magnitude = significand * _power_of_two(tirx.max(exponent, 1) - bias - mantissa_bits)
    if infinity is not None:
        special = tirx.Select(mantissa > 0, tirx.const(np.nan, "float32"), infinity)
        magnitude = tirx.Select(exponent == 2**exponent_bits - 1, special, magnitude)
    return tirx.Select(value >> exponent_bits + mantissa_bits > 0, magnitude * -1.0, magnitude)


def _trellis_level(trellis: Trellis, row: Expr, column: Expr) -> Expr:
    state, one = (row + trellis.offset).astype("uint64"), constant(1, "uint64")
    for step in range(trellis.width):
        multiplier = tirx.Select(column % trellis.width >= step, constant(trellis.multiplier, "uint64"), one)
        state = state * multiplier & constant(2**32 - 1, "uint64")
    return sum((state >> 8 * byte & 63).astype("int32") for byte in range(4))
