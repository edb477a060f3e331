"""The sum of two rows."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir.vectors import Expr


@elementwise
def add(x: Element, other: Element) -> Expr:
    return x + other
