"""The logarithm of a recurrent state's decay: rate * softplus(x + bias), with a negative rate."""

from tvm import te

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir.functions import at_least, exp, named
from rowloom.schedules.tir.vectors import Expr

TERMS = 8  # the next one is below 2e-9 of the sum


def _twice_atanh(s: Expr) -> Expr:
    """By its power series, for s up to 1/3."""
    series = 2 / (2 * TERMS - 1)
    for term in reversed(range(TERMS - 1)):
        series = s * s * series + 2 / (2 * term + 1)
    return s * series


def _softplus(x: Expr) -> Expr:
    # log(1 + z) is 2 atanh(z / (2 + z)), which keeps the precision of a small z.
    rest = named(exp(-te.abs(x)), lambda z: named(z / (z + 2.0), _twice_atanh))
    return at_least(x, 0.0) + rest


@elementwise
def log_decay(x: Element, bias: Element, rate: Element) -> Expr:
    return named(x + bias, _softplus) * rate
