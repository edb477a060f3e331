"""SwiGLU."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def silu_gate(gate: Element, up: Element) -> Expr:
    return functions.silu(gate) * up
