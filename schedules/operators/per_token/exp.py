"""The exponential of each element."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def exp(x: Element) -> Expr:
    return functions.exp(x)
