"""x / sqrt(mean(x * x) + epsilon) * weight"""

from tvm import te

from rowloom.schedules.operators.token_kernels import Loops, Row, Scalar, per_token
from rowloom.schedules.tir.vectors import convert


@per_token
def rms_norm(loops: Loops, x: Row, weight: Row, epsilon: Scalar) -> None:
    squares = loops.total(lambda i: x(i) * x(i))
    inverse_rms = 1.0 / te.sqrt(squares / convert("float32", loops.n) + epsilon)
    loops.store(lambda i: x(i) * inverse_rms * weight(i))
