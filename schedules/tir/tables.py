"""A table of integers as an expression of its indices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from rowloom.schedules.tir.vectors import Expr


@dataclass(frozen=True)
class _Digits:
    """Neighbouring binary digits of one index: `index // unit % span`."""

    axis: int
    unit: int
    span: int = 2

    def of(self, indices: Sequence[Expr]) -> Expr:
        return indices[self.axis] // self.unit % self.span


def tabulated(table: NDArray[Any], indices: Sequence[Expr]) -> Expr:
    """`table[indices]`, as arithmetic such as `k % 16 + k // 32 % 8 * 16` wherever the table is regular."""
    widths = [(size - 1).bit_length() for size in table.shape]
    digits = [_Digits(axis, 1 << bit) for axis, width in enumerate(widths) for bit in reversed(range(width))]
    missing = [(0, 2**width - size) for width, size in zip(widths, table.shape, strict=True)]
    padded = np.pad(table.astype(float), missing, constant_values=np.nan)
    return _expression(padded.reshape([2] * len(digits)), digits, indices)


def _expression(cube: NDArray[np.float64], digits: list[_Digits], indices: Sequence[Expr]) -> Expr:
    """The cube has an axis for each digit. A NaN in it is never asked for."""
    terms: list[tuple[_Digits, int]] = []
    irregular: list[_Digits] = []
    for axis, digit in reversed(list(enumerate(digits))):
        steps = np.diff(cube, axis=axis)
        if np.nanmin(steps, initial=np.inf) < np.nanmax(steps, initial=-np.inf):
            irregular.insert(0, digit)
            continue
        cube = np.asarray(cube.take(0, axis))
        if not np.isnan(steps).all():
            _add_term(terms, digit, int(np.nanmax(steps)))
    if irregular:
        low, high = (_expression(half, irregular[1:], indices) for half in cube)
        rest = tirx.Select(irregular[0].of(indices) > 0, high, low)
    else:
        rest = tirx.const(int(cube), "int32")
    return sum((digit.of(indices) * step for digit, step in terms if step), rest)


def _add_term(terms: list[tuple[_Digits, int]], digit: _Digits, step: int) -> None:
    """A digit that continues the last term widens it."""
    if terms:
        last, last_step = terms[-1]
        if (digit.axis, digit.unit, step) == (last.axis, last.unit * last.span, last_step * last.span):
            terms[-1] = replace(last, span=2 * last.span), last_step
            return
    terms.append((digit, step))
