"""x * sigmoid(x)"""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def silu(x: Element) -> Expr:
    return functions.silu(x)
