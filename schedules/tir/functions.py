"""Elementary functions of one float32, for use in tensor expressions."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from rowloom.schedules.tir.vectors import Expr, view_as

# Adding this rounds a float to an integer, which then lies in the sum's low bits.
ROUNDER = 1.5 * 2**23

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Minimax fits, highest power first: (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2, and 2^r for |r| <= 1/2.
_EXP = (0.00138146233, 0.00836871264, 0.0416683874, 0.166665207, 0.499999935)
_ROUGH_EXP2 = (0.05500912, 0.2422115, 0.693283, 1.0)


def named(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """`use(value)` with one copy of `value`, whose size would otherwise multiply at each level."""
    name = tirx.Var("t", value.ty)
    return tirx.Let(name, value, use(name))


def at_least(x: Expr, low: float) -> Expr:
    """Unlike a maximum, this is sure to keep NaN."""
    return named(x, lambda x: tirx.Select(x < low, tirx.const(low, "float32"), x))


def at_most(x: Expr, high: float) -> Expr:
    return named(x, lambda x: tirx.Select(x > high, tirx.const(high, "float32"), x))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def exp(x: Expr) -> Expr:
    """Within 2 ulp, with or without fused multiply-adds."""

    def from_parts(x: Expr, rounded: Expr) -> Expr:
        n = rounded - ROUNDER
        near_one = named(
            n * -_LN2_LOW + (n * -_LN2_HIGH + x), lambda r: (_polynomial(_EXP, r) * (r * r) + r) + 1.0
        )
        # Two powers of two reach subnormals and infinity, with one rounding.
        bits = view_as("int32", rounded)
        first, second = (view_as("float32", (part + 127) << 23) for part in (bits >> 1, bits - (bits >> 1)))
        return near_one * first * second

    clamped = at_most(at_least(x, -104.0), 89.0)
    return named(clamped, lambda x: named(x * math.log2(math.e) + ROUNDER, lambda n: from_parts(x, n)))


def rough_exp2(x: Expr) -> Expr:
    """2^x to 1e-4 for x <= 0. It is zero below 2^-40, which keeps slow subnormals out of what follows."""

    def from_parts(x: Expr, rounded: Expr) -> Expr:
        near_one = named(x - (rounded - ROUNDER), lambda r: _polynomial(_ROUGH_EXP2, r))
        power = view_as("float32", view_as("int32", near_one) + (view_as("int32", rounded) << 23))
        return tirx.Select(x < -40.0, tirx.const(0, "float32"), power)

    return named(x, lambda x: named(x + ROUNDER, lambda n: from_parts(x, n)))


def times_sigmoid(x: Expr, argument: Expr) -> Expr:
    # The quotient is zero long before the bound, which only spares -inf from becoming NaN.
    return at_least(x, -104.0) / (exp(-argument) + 1.0)


def silu(x: Expr) -> Expr:
    return times_sigmoid(x, x)


def gelu(x: Expr) -> Expr:
    """The tanh form."""
    factor = 2 * math.sqrt(2 / math.pi)
    return times_sigmoid(x, x * (x * x * (0.044715 * factor) + factor))


def capped(x: Expr, cap: Expr) -> Expr:
    """cap * tanh(x / cap)"""
    return cap - 2.0 * cap / (exp(x * (2.0 / cap)) + 1.0)
