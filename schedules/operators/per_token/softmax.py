"""exp(x), scaled to a sum of one."""

from tvm import te, tirx

from rowloom.schedules.operators.token_kernels import Loops, Row, per_token
from rowloom.schedules.tir import functions


@per_token
def softmax(loops: Loops, x: Row) -> None:
    peak = loops.reduce(lambda i: x(i), loops.n, te.max, tirx.const(float("-inf"), "float32"))
    loops.store(lambda i: functions.exp(x(i) - peak))
    powers = loops.result()
    total = loops.total(lambda i: powers(i))
    loops.store(lambda i: powers(i) * (1.0 / total))
