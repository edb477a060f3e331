"""The ideal scale, and perhaps bias, of each run of values: real numbers, not yet what a format stores.

A run is rounded to its levels in several ways. Each is refitted by weighted least squares, and the one with
the least error wins. Fitting in units of a run's own size keeps every square from overflowing.
"""

from dataclasses import dataclass
from itertools import product

from tvm import tirx

from rowloom.schedules.quantizers import TILE_ROWS
from rowloom.schedules.quantizers.ladders import Ladder
from rowloom.schedules.quantizers.rounding import TINY, Rounding, reciprocal
from rowloom.schedules.quantizers.structure import WHOLE_ROW
from rowloom.schedules.quantizers.tile import Formula, Tile, Values, floats
from rowloom.schedules.tir.functions import named
from rowloom.schedules.tir.vectors import Expr, constant, view_as

# How far past the outermost level to aim a run's peak, in steps: the most useful first, by squared error on
# real weights. The first 8 come within 0.2% of a 38-point scan at 4 bits, and all 12 beat it by 1% at 6 bits.
OFFSETS = (0.0, -0.9, 0.35, -0.3, -1.9, -1.15, 0.6, 0.15, -2.9, -2.2, -0.7, -3.9)
# These clip the peak, which pays only if it may be unimportant. Then Q4_0's KL divergence falls 8%.
CLIPPING_OFFSETS = (0.9, 1.3, 1.8, 2.4)
# With under 16 levels a step is too coarse a measure, so the peak is aimed at multiples of the outermost one.
MULTIPLES = (1.0, 1.1, 0.9, 1.2, 0.8, 1.35, 0.68, 1.55)
CLIPPING_MULTIPLES = (1.8, 2.2, 2.8, 3.6)
LONG_RUN = 128  # from this many values on, the peak is so rare that clipping it pays without importance too
# With a bias, each end of a run is aimed by itself.
END_OFFSETS = (-0.5, -0.15, 0.2, 0.55)
GUIDED_END_OFFSETS = (-0.8, -0.4, 0.0, 0.4, 0.8, 1.5)
# Draws a fit towards the scale that it was rounded with, which decides when all values fall on one level.
RIDGE = 1e-5


@dataclass(frozen=True)
class Fit:
    scale: Values
    error: Values  # comparable only with that of other levels for the same run
    stiffness: Values  # the weighted squared error grows by this times the square of a change in the scale
    bias: Values | None = None
    mean_level: Values | None = None  # a change in the scale costs least if this level stays where it is


def signed_peak(tile: Tile, x: Values, span: int) -> Values:
    """The value of largest magnitude in each span, or a NaN if there is one."""

    def rotated(bits: Expr, count: int) -> Expr:
        return bits << constant(count, "uint32") | bits >> constant(32 - count, "uint32")

    # With the sign moved to the lowest bit, floats compare as their magnitudes do.
    zero = constant(0, "uint32", TILE_ROWS)
    key = tile.reduce("key", span, x.span, tirx.max, zero, lambda k: rotated(view_as("uint32", x(k)), 1))
    return tile.compute("peak", span, lambda k: view_as("float32", rotated(key(k), 31)))


class Fitter:
    """For runs of `span` columns of `x`. `guided` widens the search, for weights that differ greatly."""

    def __init__(self, tile: Tile, x: Values, weight: Values, peak: Values, guided: bool) -> None:
        self.tile, self.x, self.weight, self.peak, self.guided = tile, x, weight, peak, guided
        self.span, self.rounding = peak.span, Rounding(tile.target.primitives)

    def scale(self, levels: Ladder, signed: bool) -> Fit:
        """For `scale * level`. Unless `signed`, the scale is positive."""
        tile, span, grain, weight = self.tile, self.span, self.x.span, self.weight
        unit = self.peak if signed else tile.compute("unit", span, lambda k: tirx.abs(self.peak(k)))
        per_unit = tile.compute("per_unit", span, lambda k: reciprocal(unit(k)))
        value = tile.compute("value", grain, lambda k: self.x(k) * per_unit(k))
        aims = self._aims(levels, signed)
        count, listed = len(aims), tile.constants("aims", aims)
        reach = self.reach(value, levels)
        widest = None if signed else tile.compute("widest", span, lambda k: reciprocal(reach(k)))

        def moment(k: Expr, c: Expr, squared: Expr) -> Expr:
            level = self.rounding.nearest(levels, value(k) * (listed(c) * widest(k) if widest else listed(c)))
            return named(
                level, lambda level: weight(k) * level * tirx.if_then_else(squared == 1, level, value(k))
            )

        moments = tile.total("moments", span, grain, moment, count, 2)
        squares = tile.total("squares", span, grain, lambda k: weight(k) * value(k) * value(k))
        fitted = tile.compute(
            "fitted", span, lambda k, c: moments(k, c, 0) / tirx.max(moments(k, c, 1), TINY), count
        )

        def error(k: Expr, c: Expr) -> Expr:
            return squares(k) - fitted(k, c) * moments(k, c, 0)

        pick = tile.best(span, count, error)
        return Fit(
            pick("scale", lambda k, c: fitted(k, c) * unit(k)),
            pick("error", error),
            pick("stiffness", lambda k, c: moments(k, c, 1)),
        )

    def _aims(self, levels: Ladder, signed: bool) -> list[float]:
        """Where among the levels to put a run's peak. If not `signed`, as multiples of the outermost one."""
        values = levels.values.tolist()
        ends = sorted([(values[0], values[1]), (values[-1], values[-2])], key=lambda end: -abs(end[0]))
        is_even = levels.step is not None and len(levels) >= 16
        if not signed or is_even or levels.low == -levels.high or abs(ends[1][0]) < levels.largest / 2:
            del ends[1]
        is_long = self.span == WHOLE_ROW or self.span >= LONG_RUN * self.x.span
        clips = self.guided or (is_long and levels.largest < 127)
        if len(levels) < 16:
            aims = [end * times for end, _ in ends for times in MULTIPLES + CLIPPING_MULTIPLES * clips]
        else:
            count = 4 if len(ends) > 1 or levels.largest == 127 else 8 if len(levels) == 16 else 12
            offsets = OFFSETS[:count] + CLIPPING_OFFSETS * clips
            aims = [end + (end - neighbour) * offset for end, neighbour in ends for offset in offsets]
        return aims if signed else [aim / ends[0][0] for aim in aims]

    def reach(self, value: Formula, levels: Ladder) -> Values:
        """The least scale with which no value lies past the outermost level on its side."""
        ends = [end for end in (min(levels.low, 0), max(levels.high, 0)) if end]

        def needed(k: Expr) -> Expr:
            return tirx.max(value(k) * (1 / ends[0]), value(k) * (1 / ends[-1]))

        return self.tile.reduce("reach", self.span, self.x.span, tirx.max, floats(0), needed)

    def scale_and_bias(self, levels: Ladder, from_zero: bool) -> Fit:
        """For `scale * level + bias`, with a positive scale. `from_zero` keeps zero within a run's range."""
        tile, span, x, weight = self.tile, self.span, self.x, self.weight
        low = tile.reduce("low", span, 1, tirx.min, floats(0 if from_zero else float("inf")), x)
        high = tile.reduce("high", span, 1, tirx.max, floats(-float("inf")), x)
        middle = tile.compute("middle", span, lambda k: high(k) * 0.5 + low(k) * 0.5)
        unit = tile.compute("unit", span, lambda k: high(k) * 0.5 - low(k) * 0.5)
        per_unit = tile.compute("per_unit", span, lambda k: reciprocal(unit(k)))
        value = tile.compute("value", 1, lambda k: (x(k) - middle(k)) * per_unit(k))
        ranges = self._ranges(levels)
        count = len(ranges)
        slope = tile.constants("slopes", [(top - bottom) / 2 for bottom, top in ranges])
        centre = tile.constants("centres", [(top + bottom) / 2 for bottom, top in ranges])

        def moment(k: Expr, c: Expr, which: Expr) -> Expr:
            def term(level: Expr) -> Expr:
                other = tirx.if_then_else(which == 1, level, value(k))
                return tirx.if_then_else(which == 0, weight(k) * level, weight(k) * level * other)

            return named(self.rounding.nearest(levels, value(k) * slope(c) + centre(c)), term)

        moments = tile.total("moments", span, 1, moment, count, 3)
        total = tile.total("total", span, 1, weight)
        per_total = tile.compute("per_total", span, lambda k: reciprocal(total(k)))
        mean = self.mean(value)
        spread = tile.total(
            "spread", span, 1, lambda k: weight(k) * (value(k) - mean(k)) * (value(k) - mean(k))
        )

        def mean_level(k: Expr, c: Expr) -> Expr:
            return moments(k, c, 0) * per_total(k)

        def variance(k: Expr, c: Expr) -> Expr:
            return tirx.max(moments(k, c, 1) - moments(k, c, 0) * mean_level(k, c), 0.0)

        def covariance(k: Expr, c: Expr) -> Expr:
            return moments(k, c, 2) - moments(k, c, 0) * mean(k)

        def refit(k: Expr, c: Expr) -> Expr:
            pull = total(k) * slope(c) * RIDGE
            return (covariance(k, c) + pull) / tirx.max(variance(k, c) + pull * slope(c), TINY)

        def error(k: Expr, c: Expr) -> Expr:
            return spread(k) + fitted(k, c) * (fitted(k, c) * variance(k, c) - 2.0 * covariance(k, c))

        fitted = tile.compute("fitted", span, refit, count)
        pick = tile.best(span, count, error)
        return Fit(
            pick("scale", lambda k, c: fitted(k, c) * unit(k)),
            pick("error", error),
            pick("stiffness", lambda k, c: variance(k, c) + total(k)),
            pick("bias", lambda k, c: (mean(k) - fitted(k, c) * mean_level(k, c)) * unit(k) + middle(k)),
            pick("mean_level", mean_level),
        )

    def mean(self, values: Values) -> Values:
        total = self.tile.total("total", self.span, 1, self.weight)
        weighted = self.tile.total("weighted", self.span, 1, lambda k: self.weight(k) * values(k))
        return self.tile.compute("mean", self.span, lambda k: weighted(k) * reciprocal(total(k)))

    def _ranges(self, levels: Ladder) -> list[tuple[float, float]]:
        """Where among the levels to put a run's lowest and highest values."""
        step = (levels.high - levels.low) / max(len(levels) - 1, 2)
        offsets = GUIDED_END_OFFSETS if self.guided else END_OFFSETS
        return [(levels.low - a * step, levels.high + b * step) for a, b in product(offsets, offsets)]
