"""Rounding a vector of floats to what a format can store."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from rowloom.schedules.quantizers import TILE_ROWS
from rowloom.schedules.quantizers.ladders import Ladder
from rowloom.schedules.quantizers.structure import Factor
from rowloom.schedules.quantizers.tile import floats, integers
from rowloom.schedules.targets.portable import Portable
from rowloom.schedules.tir.functions import ROUNDER, named
from rowloom.schedules.tir.vectors import Expr, concatenate, convert, shuffle, view_as

TINY = 1e-30  # smaller divisors count as zero
EXPONENT_BITS = 0x7F800000
FLOAT_STEP = 0.015  # between the candidates for a float, relative to its value


def reciprocal(value: Expr) -> Expr:
    return tirx.Select(tirx.abs(value) > TINY, 1.0 / value, floats(0))


def is_not_finite(value: Expr) -> Expr:
    return convert("int32", (view_as("int32", value) & EXPONENT_BITS) >= EXPONENT_BITS)


def narrowed(kind: str, value: Expr, primitives: Portable) -> Expr:
    """The bits of the nearest f16, bf16 or f32."""
    if kind == "f32":
        return view_as("int32", value)
    return convert("int32", (primitives.float_to_half if kind == "f16" else primitives.float_to_bf16)(value))


def widened(kind: str, bits: Expr, primitives: Portable) -> Expr:
    if kind == "f16":
        return primitives.half_to_float(convert("uint16", bits))
    return view_as("float32", convert("int32", bits) << 16 if kind == "bf16" else bits)


class Rounding:
    """A value is chosen by its rank in a ladder, or by its bits if it is a float."""

    def __init__(self, primitives: Portable) -> None:
        self.primitives = primitives

    def nearest(self, ladder: Ladder, x: Expr) -> Expr:
        if ladder.step == 1 and ladder.low.is_integer():
            return _round_within(x, ladder.low, ladder.high)
        if ladder.step:
            return _even_rank(ladder, x) * ladder.step + ladder.low
        if self._table_is_cheaper(ladder):
            return convert("float32", self._by_half_steps(ladder, x, ladder.values - ladder.low)) + ladder.low
        if np.array_equal(ladder.values, -ladder.values[::-1]):
            upper = ladder.values[ladder.values >= 0]
            magnitude = _by_comparing(upper, tirx.abs(x), [floats(value) for value in upper])
            return view_as("float32", view_as("int32", magnitude) | view_as("int32", x) & integers(1 << 31))
        return _by_comparing(ladder.values, x, [floats(value) for value in ladder.values])

    def rank(self, ladder: Ladder, x: Expr) -> Expr:
        """Of the nearest value."""
        if ladder.step:
            return convert("int32", _even_rank(ladder, x))
        if self._table_is_cheaper(ladder):
            return self._by_half_steps(ladder, x, np.arange(len(ladder)))
        return _by_comparing(ladder.values, x, [integers(rank) for rank in range(len(ladder))])

    def choose(self, factor: Factor, x: Expr) -> Expr:
        if factor.ladder:
            return self.rank(factor.ladder, x)
        return narrowed(factor.kind, x * (1 / factor.coefficient), self.primitives)

    def neighbour(self, factor: Factor, choice: Expr, distance: Expr) -> Expr:
        """The choice some steps further on. `distance` is one integer for all lanes."""
        if factor.ladder:
            return _clamped(choice + distance, 0, len(factor.ladder) - 1)
        return self.choose(
            factor, self.value(factor, choice) * (distance.astype("float32") * FLOAT_STEP + 1.0)
        )

    def value(self, factor: Factor, choice: Expr) -> Expr:
        ladder = factor.ladder
        if not ladder:
            return widened(factor.kind, choice, self.primitives) * factor.coefficient
        if ladder.step:
            return convert("float32", choice) * ladder.step + ladder.low
        bits = ladder.values.astype(np.float32).view(np.int32)
        return view_as("float32", self.primitives.gather(bits.tolist(), choice))

    def entry(self, table: NDArray[np.int64], index: Expr) -> Expr:
        """`table[index]`"""
        if len(steps := set(np.diff(table).tolist())) < 2:
            return index * sum(steps) + int(table[0])
        if self.primitives.table_bytes and len(table) <= 256 and 0 <= table.min() <= table.max() < 256:
            return self._look_up(table, index)
        return self.primitives.gather(table.tolist(), _clamped(index, 0, len(table) - 1))  # even from a NaN

    def _table_is_cheaper(self, ladder: Ladder) -> bool:
        """Than a comparison and a selection for each value."""
        distances = ladder.values - ladder.low
        if not self.primitives.table_bytes or distances[-1] > 255 or (distances % 1).any():
            return False
        return 3 + _padded_size(2 * int(distances[-1]) + 1) // self.primitives.table_bytes < len(ladder) - 1

    def _by_half_steps(self, ladder: Ladder, x: Expr, labels: NDArray[Any]) -> Expr:
        """The label of the nearest value. Between integers, that changes only at multiples of a half."""
        middles = np.arange(ladder.low, ladder.high + 0.5, 0.5) + 0.25
        table = labels[np.searchsorted((ladder.values[1:] + ladder.values[:-1]) / 2, middles)]
        cell = convert("int32", _clamped(x * 2.0 + -2 * ladder.low, 0.0, len(table) - 1.0))
        return self._look_up(table, cell)

    def _look_up(self, table: NDArray[Any], index: Expr) -> Expr:
        """In a table of bytes, with the target's byte shuffles."""
        if len(table) > 256:
            halves = table[256:], table[:256]
            return named(
                index, lambda i: tirx.Select(i > 255, *(self._look_up(half, i & 255) for half in halves))
            )
        padded = table.astype(np.uint8).tobytes().ljust(_padded_size(len(table)), b"\0")
        lanes = self.primitives.lanes

        def by_native_vectors(index: Expr) -> Expr:
            pieces = (shuffle([index], range(first, first + lanes)) for first in range(0, TILE_ROWS, lanes))
            found = (
                self.primitives.look_up(lambda x: x, padded, view_as("uint8", piece)) for piece in pieces
            )
            return concatenate([view_as("int32", each) for each in found]) & 255

        return named(index, by_native_vectors)


def _padded_size(count: int) -> int:
    return max(16, 1 << (count - 1).bit_length())


def _by_comparing(values: NDArray[np.float64], x: Expr, labels: list[Expr]) -> Expr:
    """The label of the value nearest to x."""

    def label(x: Expr) -> Expr:
        picked = labels[0]
        for (below, above), own in zip(pairwise(values), labels[1:], strict=True):
            picked = tirx.Select(x > float(below + above) / 2, own, picked)
        return picked

    return named(x, label)


def _even_rank(ladder: Ladder, x: Expr) -> Expr:
    assert ladder.step
    return _round_within(x * (1 / ladder.step) + -ladder.low / ladder.step, 0, len(ladder) - 1)


def _round_within(x: Expr, low: float, high: float) -> Expr:
    """Unlike a rounding instruction, every target has this."""
    return _clamped(x + ROUNDER, ROUNDER + low, ROUNDER + high) - ROUNDER


def _clamped(x: Expr, low: float, high: float) -> Expr:
    return tirx.min(tirx.max(x, low), high)
