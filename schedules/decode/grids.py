"""Codes from a grid: a table whose rows each give the levels of several columns."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from rowloom.schedules.decode.moves import Mover, packed
from rowloom.schedules.formats.description import SMALL_GRID, Scheme, Trellis
from rowloom.schedules.formats.notation import Bit
from rowloom.schedules.tir.vectors import Expr, byte_pattern, constant, lanes_of, shift_right, shim, view_as

# Byte permutes that search this much at once beat a gather.
SEARCH_BYTES = 128


def grid_codes(mover: Mover, quantity: str, column: int, codes: NDArray[np.int64]) -> Expr:
    """Four columns from `column` on, where level i of the grid has the code `codes[i]`."""
    format, primitives = mover.memory.format, mover.primitives
    if isinstance(format.scheme.grid, Trellis):
        return _from_levels(mover, _trellis_levels(mover, format.scheme.grid, quantity, column), codes)
    levels = _levels(format.scheme)
    if levels.size <= SMALL_GRID:
        return _from_small_grid(mover, quantity, column, codes[levels])
    width = levels.shape[1]
    table = np.resize(codes, 4 if width == 8 else 16).astype(np.uint8).tobytes()
    if primitives.table_bytes >= SEARCH_BYTES:
        first = column - column % (4 * width)
        rows = tuple(format.locate(quantity, first + width * i).bits for i in range(4))
        return primitives.look_up(
            mover.let, table, _searched(mover, rows, (column - first) // width, column % width)
        )
    row = format.locate(quantity, column).bits
    if width == 4:
        return view_as("uint8", _gathered(mover, row, codes[levels].astype(np.uint8).tobytes()))
    nibbles = _gathered(mover, row, (levels[:, :4] | levels[:, 4:] << 4).astype(np.uint8).tobytes())
    index = view_as("uint8", shift_right(nibbles, column % width) & 0x0F0F0F0F)
    return primitives.look_up(mover.let, table, mover.let(index))


@cache
def _levels(scheme: Scheme) -> NDArray[np.intp]:
    return np.searchsorted(scheme.grid_levels, scheme.grid_rows)


def _from_small_grid(mover: Mover, quantity: str, column: int, codes: NDArray[np.int64]) -> Expr:
    """One byte indexes a row and a column at once."""
    (height, width), primitives = codes.shape, mover.primitives
    rows = [mover.memory.format.locate(quantity, column + j).bits for j in range(4)]
    starts = byte_pattern(bytes((column + j) % width * height for j in range(4)), 4 * primitives.lanes)
    index = mover.let(view_as("uint8", mover.lane(packed(rows))) | starts)
    return primitives.look_up(mover.let, codes.T.astype(np.uint8).tobytes(), index)


def _trellis_levels(mover: Mover, trellis: Trellis, quantity: str, column: int) -> Expr:
    """Four columns' levels as bytes, counted from the lowest."""
    row, lanes = mover.memory.format.locate(quantity, column).bits, mover.primitives.lanes
    seed = mover.once(("seed", row), lambda: mover.lane(row) + trellis.offset)
    ones, word = constant(0x01010101, "int32", lanes), constant(0, "int32", lanes)
    for j in reversed(range(4)):  # a level fits a byte, so each can be added below the later ones
        state = _wrapping_product(seed, constant(trellis.factor(column + j), "int32", lanes))
        word = mover.let(mover.primitives.multiply_add_bytes(word << 8, mover.let(state & 0x3F3F3F3F), ones))
    return view_as("uint8", word)


def _wrapping_product(first: Expr, second: Expr) -> Expr:
    """Modulo 2 ** 32. TVM tells LLVM that a product never overflows, even an unsigned one."""
    dtype, kind = str(first.ty.dtype), f"<{lanes_of(first)} x i32>"
    source = f"""
        define {kind} @multiply_{dtype}({kind} %a, {kind} %b) {{
          %product = mul {kind} %a, %b
          ret {kind} %product
        }}"""
    return shim(dtype, f"multiply_{dtype}", source, first, second)


def _from_levels(mover: Mover, levels: Expr, codes: NDArray[np.int64]) -> Expr:
    """`codes[levels]`, by arithmetic if the codes are the levels or their magnitudes."""
    rising = np.arange(len(codes))
    magnitudes = tirx.max(levels, constant(len(codes) - 1, "uint8") - levels)
    for values, vector in ((rising, levels), (np.maximum(rising, rising[::-1]), magnitudes)):
        if len(offsets := set(codes - values)) == 1:
            return vector + constant(int(offsets.pop()), "uint8")
    return mover.primitives.look_up(mover.let, np.resize(codes, 256).astype(np.uint8).tobytes(), levels)


def _gathered(mover: Mover, row: tuple[Bit, ...], table: bytes) -> Expr:
    return mover.once(
        ("gather", row, table),
        lambda: mover.primitives.gather(np.frombuffer(table, "<i4").tolist(), mover.lane(row)),
    )


def _searched(mover: Mover, rows: tuple[tuple[Bit, ...], ...], which: int, column: int) -> Expr:
    """Levels in the low bits of each byte. A grid row is packed in 16 bits, and four are found at once."""
    levels = _levels(mover.memory.format.scheme)
    bits = 16 // levels.shape[1]
    entries = (levels << bits * np.arange(levels.shape[1])).sum(axis=1)
    index = view_as("uint8", mover.lane(packed([row[:8] for row in rows])))

    def search(table: NDArray[np.uint8]) -> Expr:
        if len(table) == 256:
            return mover.primitives.look_up(mover.let, table.tobytes(), index)
        half = len(table) // 2
        upper = mover.test(tuple(row[half.bit_length() - 1] for row in rows))
        return mover.let(tirx.Select(upper, search(table[half:]), search(table[:half])))

    def picked(byte: int) -> Expr:
        found = mover.once(("search", rows, byte), lambda: search((entries >> 8 * byte).astype(np.uint8)))
        offsets = [8 * which + (column + j) * bits % 8 for j in range(4)]
        return mover.primitives.pick_bits(view_as("int32", found), offsets)

    if bits == 2:
        return picked(column // 4)
    second = byte_pattern(b"\0\0\1\1", 4 * mover.primitives.lanes) != constant(0, "uint8")
    return tirx.Select(second, picked(1), picked(0))
