"""Codes from a grid: a table whose rows each give the levels of 8 or 4 columns."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from rowloom.schedules.decode.moves import Mover, packed
from rowloom.schedules.formats.description import Scheme
from rowloom.schedules.formats.notation import Bit
from rowloom.schedules.tir.vectors import Expr, byte_pattern, constant, shift_right, view_as

# Byte permutes that search this much at once beat a gather.
SEARCH_BYTES = 128


def grid_codes(mover: Mover, quantity: str, column: int, codes: NDArray[np.int64]) -> Expr:
    """Four columns from `column` on, where level i of the grid has the code `codes[i]`."""
    format, primitives = mover.memory.format, mover.primitives
    levels = _levels(format.scheme)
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
    return np.searchsorted(np.unique(scheme.grid_rows), scheme.grid_rows)


def _gathered(mover: Mover, row: tuple[Bit, ...], table: bytes) -> Expr:
    return mover.once(
        ("gather", row),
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
