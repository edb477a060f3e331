"""cap * tanh(x / cap), which keeps Gemma's logits within the cap."""

from rowloom.schedules.operators.token_kernels import Element, Scalar, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def soft_cap(x: Element, cap: Scalar) -> Expr:
    return functions.capped(x, cap)
