"""The tanh form of GELU."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def gelu(x: Element) -> Expr:
    return functions.gelu(x)
