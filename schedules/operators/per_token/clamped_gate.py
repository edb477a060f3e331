"""The clamped SwiGLU of gpt-oss."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir.functions import at_least, at_most, named, times_sigmoid
from rowloom.schedules.tir.vectors import Expr

LIMIT = 7.0
STEEPNESS = 1.702  # with it, x * sigmoid approximates GELU


@elementwise
def clamped_gate(gate: Element, up: Element) -> Expr:
    activation = named(at_most(gate, LIMIT), lambda x: times_sigmoid(x, x * STEEPNESS))
    return activation * (at_most(at_least(up, -LIMIT), LIMIT) + 1.0)
