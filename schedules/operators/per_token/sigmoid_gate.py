"""A row times the logistic function of another."""

from rowloom.schedules.operators.token_kernels import Element, elementwise
from rowloom.schedules.tir import functions
from rowloom.schedules.tir.vectors import Expr


@elementwise
def sigmoid_gate(gate: Element, x: Element) -> Expr:
    return x / (functions.exp(-gate) + 1.0)
