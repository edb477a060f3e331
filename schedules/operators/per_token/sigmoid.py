"""The logistic function."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def sigmoid(x: Element) -> Expr:
    return 1.0 / (functions.exp(-x) + 1.0)
