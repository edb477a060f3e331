"""A row times a constant."""

from rowloom.schedules.operators.token_kernels import Element, Scalar, elementwise
from rowloom.schedules.tir.vectors import Expr


@elementwise
def scale(x: Element, factor: Scalar) -> Expr:
    return x * factor
