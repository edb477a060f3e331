"""The choice of scales and codes: one search, for any set of levels.

Tensors are indexed [tile, block, ..., lane], and a lane is a row, so no sum runs across a vector.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from tvm import te, tirx

from rowloom.schedules.formats import Format
from rowloom.schedules.targets.portable import Portable
from rowloom.schedules.tir.vectors import Expr, constant, view_as

TINY = 1e-30  # smaller divisors count as zero
EXPONENT_BITS = 0x7F800000
# How far past the outermost level to aim, in steps: the most useful first, by squared error on real weights.
# The first 8 come within 0.2% of a 38-point scan at 4 bits, and all 12 beat it by 1% at 6 bits.
OFFSETS = (0.0, -0.9, 0.35, -0.3, -1.9, -1.15, 0.6, 0.15, -2.9, -2.2, -0.7, -3.9)
# These clip the largest weight, which pays only if it may be unimportant. Then Q4_0's KL divergence falls 8%.
CLIPPING_OFFSETS = (0.9, 1.3, 1.8, 2.4)


class Levels:
    """The integers that a scale multiplies."""

    def __init__(self, format: Format) -> None:
        self.by_code: list[int] = format.code_tables[0].tolist()
        # -128 stays unused, as the byte products of other runtimes negate weights.
        self.values = sorted({level for level in self.by_code if level > -128})
        self.evenly_spaced = self.values[-1] - self.values[0] == len(self.values) - 1

    def nearest(self, x: Expr) -> Expr:
        if self.evenly_spaced:
            return _round_within(x, self.values[0], self.values[-1])
        if self.values != [-level for level in reversed(self.values)]:
            return _pick(x, self.values, float)
        magnitude = _pick(tirx.abs(x), [level for level in self.values if level >= 0], float)
        return view_as("float32", view_as("int32", magnitude) | view_as("int32", x) & constant(1 << 31))

    def nearest_code(self, x: Expr) -> Expr:
        if self.evenly_spaced:
            return self.nearest(x).astype("int32") - self.by_code[0]
        return _pick(x, self.values, self.by_code.index)

    def candidates(self, guided: bool) -> list[float]:
        """The levels, and points between them, at which to try putting a run's largest weight."""
        low, high = self.values[0], self.values[-1]
        clipping = CLIPPING_OFFSETS if guided else ()
        if self.evenly_spaced:
            count = 4 if low == -high else 8 if len(self.values) <= 16 else 12  # 8 bits gain little
            return [low - offset for offset in OFFSETS[:count] + clipping]
        ends = ((low, self.values[1]), (high, self.values[-2]))
        return [
            end + (end - neighbour) * offset for end, neighbour in ends for offset in OFFSETS[:4] + clipping
        ]


def per_block(like: Any, inner: tuple[int, ...], name: str, formula: Callable[..., Expr]) -> Any:
    """A tensor [tile, block, *inner, lane], as `formula(at, *inner)`. `at` reads others in that lane."""

    def element(*index: Expr) -> Expr:
        tile, block, *within, lane = index
        return formula(lambda tensor, *at: tensor(tile, block, *at, lane), *within)

    return te.compute((*like.shape[:2], *inner, like.shape[-1]), element, name)


def quantities(x: Any, importance: Any, format: Format, primitives: Portable, guided: bool) -> dict[str, Any]:
    """The stored bits of each of the format's quantities, by the columns that it serves, and `overflow`."""
    levels, run = Levels(format), format.scale_run if "s" in format.places else format.columns
    runs, is_power_of_two = format.columns // run, format.locate("d", 0).kind == "e8"
    ideal = _best_scales(x, importance, levels, run, is_power_of_two, guided)
    # With several runs, each has a signed byte `s` that multiplies the block's scale.
    largest = _signed_peak(ideal, runs, "largest") if runs > 1 else ideal

    def stored_scale(at: Any, _: Expr) -> Expr:
        scale = at(largest, 0) * (-1 / 128 if runs > 1 else 1.0)
        if is_power_of_two:
            return (view_as("int32", scale) >> 23 & 255) + 1
        return primitives.float_to_half(scale).astype("int32")

    def decoded_scale(at: Any) -> Expr:
        if is_power_of_two:
            return view_as("float32", at(stored["d"], 0) - 1 << 23)
        return primitives.half_to_float(at(stored["d"], 0).astype("uint16"))

    def multiplier(at: Any, h: Expr) -> Expr:
        return _round_within(at(ideal, h) * _reciprocal(at(scale)), -128, 127).astype("int32")

    def reciprocal(at: Any, h: Expr) -> Expr:
        return _reciprocal(at(scale) * at(stored["s"], h).astype("float32") if runs > 1 else at(scale))

    stored = {"d": per_block(x, (1,), "d", stored_scale)}
    scale = per_block(x, (), "scale", decoded_scale)
    if runs > 1:
        stored["s"] = per_block(x, (runs,), "s", multiplier)
    inverse = per_block(x, (runs,), "inverse", reciprocal)
    stored["q"] = per_block(
        x, (format.columns,), "q", lambda at, k: levels.nearest_code(at(x, k) * at(inverse, k // run))
    )
    stored["overflow"] = per_block(x, (), "overflow", lambda at: is_not_finite(at(scale)))
    return stored


def is_not_finite(value: Expr) -> Expr:
    return ((view_as("int32", value) & EXPONENT_BITS) == EXPONENT_BITS).astype("int32")


def _pick(x: Expr, levels: list[int], label: Callable[[int], float]) -> Expr:
    """The label of the level nearest to x."""
    picked: Expr = label(levels[0])
    for below, level in pairwise(levels):
        picked = tirx.Select(x > (below + level) / 2, label(level), picked)
    return picked


def _round_within(x: Expr, low: int, high: int) -> Expr:
    """Floats near 1.5 * 2**23 are integers. Unlike a rounding instruction, every target has this."""
    shift = 1.5 * 2**23
    return tirx.min(tirx.max(x + shift, shift + low), shift + high) - shift


def _reciprocal(value: Expr) -> Expr:
    return tirx.Select(tirx.abs(value) > TINY, 1.0 / value, 0.0)


def _signed_peak(x: Any, run: int, name: str) -> Any:
    """The value of largest magnitude in each run, or a NaN if there is one."""
    runs, k = int(x.shape[2]) // run, te.reduce_axis((0, run))

    def rotated(bits: Expr, count: int) -> Expr:
        return bits << tirx.const(count, "uint32") | bits >> tirx.const(32 - count, "uint32")

    # With the sign moved to the lowest bit, floats compare as their magnitudes do.
    key = per_block(
        x, (runs,), f"{name}_key", lambda at, h: te.max(rotated(view_as("uint32", at(x, h * run + k)), 1), k)
    )
    return per_block(x, (runs,), name, lambda at, h: view_as("float32", rotated(at(key, h), 31)))


def _best_scales(
    x: Any, importance: Any, levels: Levels, run: int, is_power_of_two: bool, guided: bool
) -> Any:
    """Round each run at several scales, refit each by weighted least squares, and keep the least error."""
    runs, peak = int(x.shape[2]) // run, _signed_peak(x, run, "peak")
    candidates = [8.0, 4.0] if is_power_of_two else levels.candidates(guided)
    count = len(candidates)

    def unit_of(at: Any, h: Expr) -> Expr:
        bits = view_as("int32", at(peak, h))
        return view_as("float32", bits & EXPONENT_BITS) if is_power_of_two else at(peak, h)

    def error_weight(tile: Expr, block: Expr, h: Expr, k: Expr, lane: Expr) -> Expr:
        """A run's largest weight counts twice as much as its smallest, since models lean on outliers."""
        size = value(tile, block, h, k, lane)
        return (size * size + 1.0) * importance(block, h * run + k)

    # Searching in units of the peak makes the candidates constants, and no square can overflow.
    unit = per_block(x, (runs,), "unit", unit_of)
    per_unit = per_block(x, (runs,), "per_unit", lambda at, h: _reciprocal(at(unit, h)))
    value = per_block(x, (runs, run), "value", lambda at, h, k: at(x, h * run + k) * at(per_unit, h))
    weight = te.compute(value.shape, error_weight, "weight")
    k = te.reduce_axis((0, run))

    def moment(at: Any, h: Expr, c: Expr, squared: Expr) -> Expr:
        level = levels.nearest(at(value, h, k) * _constant_at(candidates, c))
        return te.sum(at(weight, h, k) * level * tirx.if_then_else(squared == 1, level, at(value, h, k)), k)

    def refit(at: Any, h: Expr, c: Expr) -> Expr:
        if is_power_of_two:
            return _constant_at([1 / candidate for candidate in candidates], c)
        return at(moments, h, c, 0) / tirx.max(at(moments, h, c, 1), TINY)

    def error_saved(at: Any, h: Expr, c: Expr) -> Expr:
        return at(fitted, h, c) * (2.0 * at(moments, h, c, 0) - at(fitted, h, c) * at(moments, h, c, 1))

    def winner(at: Any, h: Expr) -> Expr:
        scale, best = at(fitted, h, 0), at(gain, h, 0)
        for c in range(1, count):
            scale = tirx.Select(at(gain, h, c) > best, at(fitted, h, c), scale)
            best = tirx.max(at(gain, h, c), best)
        return scale * at(unit, h)

    moments = per_block(x, (runs, count, 2), "moments", moment)
    fitted = per_block(x, (runs, count), "fitted", refit)
    gain = per_block(x, (runs, count), "gain", error_saved)
    return per_block(x, (runs,), "ideal", winner)


def _constant_at(values: list[float], index: Expr) -> Expr:
    """`values[index]`, for an index that unrolling makes a constant."""
    picked = tirx.const(float(values[0]), "float32")
    for position, value in enumerate(values[1:], 1):
        picked = tirx.if_then_else(index == position, tirx.const(float(value), "float32"), picked)
    return picked
