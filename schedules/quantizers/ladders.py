"""The values that a few stored bits can stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats import Format
from rowloom.schedules.formats.notation import Bits
from rowloom.schedules.quantizers import Unquantizable

MOST_BITS = 16  # of quantities whose combinations are listed


@dataclass(frozen=True, eq=False)
class Ladder:
    """The values that some quantities can give, in ascending order, and the bits that give each."""

    values: NDArray[np.float64]
    stored: dict[str, NDArray[np.int64]]

    @classmethod
    def of(cls, values: NDArray[Any], stored: Mapping[str, NDArray[np.int64]]) -> "Ladder":
        """From any order. NaN marks what must not be stored, and of equal values the first is kept."""
        distinct, first = np.unique(values.astype(np.float64), return_index=True)
        usable = np.isfinite(distinct)
        return cls(distinct[usable], {name: bits[first[usable]] for name, bits in stored.items()})

    def __len__(self) -> int:
        return len(self.values)

    @property
    def low(self) -> float:
        return float(self.values[0])

    @property
    def high(self) -> float:
        return float(self.values[-1])

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)

    @cached_property
    def step(self) -> float | None:
        """None unless the values are evenly spaced."""
        steps = np.diff(self.values) if len(self) > 1 else np.ones(1)
        return float(steps[0]) if np.allclose(steps, steps[0], rtol=1e-9, atol=0) else None


def settings(format: Format, names: Sequence[str]) -> tuple[dict[str, Any], dict[str, NDArray[np.int64]]]:
    """Every combination of some quantities: what each stands for, and its bits."""
    places = [format.locate(name, 0) for name in names]
    if sum(len(place.bits) for place in places) > MOST_BITS:
        raise Unquantizable(f"{', '.join(names)} has over {MOST_BITS} bits")
    patterns = [stored.ravel() for stored in np.meshgrid(*map(_patterns, places), indexing="ij")]
    numbers = map(_numbers, places, patterns)
    return dict(zip(names, numbers, strict=True)), dict(zip(names, patterns, strict=True))


def _patterns(place: Bits) -> NDArray[np.int64]:
    count = 1 << len(place.bits)
    patterns = np.arange(count)
    always_zero = sum(1 << position for position, bit in enumerate(place.bits) if not bit)
    patterns = patterns[patterns & always_zero == 0]
    is_signed = place.is_signed and not place.table
    return np.asarray(np.where(is_signed & (patterns >= count // 2), patterns - count, patterns), np.int64)


def _numbers(place: Bits, stored: NDArray[np.int64]) -> NDArray[np.float64]:
    if place.table:
        return np.array(place.table, np.float64)[stored]
    if place.kind == "e8":
        return np.asarray(np.exp2(stored - 128.0))
    if place.kind in ("e4m3", "ue4m3"):
        exponent, mantissa = stored >> 3 & 15, stored & 7
        magnitude = (mantissa + 8 * (exponent > 0)) * np.exp2(np.maximum(exponent, 1) - 10.0)
        negative = -magnitude if place.kind == "e4m3" else np.nan
        return np.where(stored & 127 == 127, np.nan, np.where(stored < 128, magnitude, negative))
    return stored.astype(np.float64)
