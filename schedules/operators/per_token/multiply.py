"""The elementwise product of two rows."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir.vectors import Expr


@elementwise
def multiply(x: Element, other: Element) -> Expr:
    return x * other
