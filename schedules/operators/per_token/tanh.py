"""The hyperbolic tangent."""

from tvm import tirx

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir.functions import exp
from rowloom.schedules.tir.vectors import Expr

SERIES_BELOW = 0.125  # where the difference from one would cancel most of the digits


@elementwise
def tanh(x: Element) -> Expr:
    square = x * x
    series = x * (square * (square * (2 / 15) - 1 / 3) + 1.0)
    return tirx.Select(square < SERIES_BELOW**2, series, 1.0 - 2.0 / (exp(x * 2.0) + 1.0))
