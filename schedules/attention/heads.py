"""What happens to one head of floats before it is encoded."""

from tvm import te

from rowloom.schedules.targets import Target
from rowloom.schedules.tir.lowering import Kernel
from rowloom.schedules.tir.vector_loops import elementwise, vector
from rowloom.schedules.tir.vectors import Expr, convert, view_as


def head_kernels(target: Target) -> list[Kernel]:
    return [
        _rope("rope_adjacent", target, adjacent=True),
        _rope("rope_neox", target, adjacent=False),
        _normalize(target),
    ]


def _rope(name: str, target: Target, adjacent: bool) -> Kernel:
    """Turn n pairs. Either style writes all first elements, then all second ones: no score can tell."""
    n = te.var("n", "int32")
    angles = vector("angles", 2 * n)
    x = vector("x", n, "int64") if adjacent else vector("x", 2 * n)

    def part(i: Expr, which: int) -> Expr:
        return view_as("float32", convert("int32", x(i) >> 32 * which)) if adjacent else x(i + which * n)

    widths = (target.lanes, 1)
    stages = [
        *elementwise(lambda i: part(i, 0) * angles(i) - part(i, 1) * angles(n + i), n, widths),
        *elementwise(lambda i: part(i, 0) * angles(n + i) + part(i, 1) * angles(i), n, widths, offset=n),
    ]
    return Kernel(name, "const float *x, const float *angles, float *y, int32_t n", stages)


def _normalize(target: Target) -> Kernel:
    """An RMS norm without weights, given the sum of x's squares."""
    n, squares, epsilon = te.var("n", "int32"), te.var("squares", "float32"), te.var("epsilon", "float32")
    x = vector("x", n)
    inverse_rms = 1.0 / te.sqrt(squares / convert("float32", n) + epsilon)
    stages = elementwise(lambda i: x(i) * inverse_rms, n, (target.lanes, 1))
    return Kernel(
        "normalize_head", "const float *x, float squares, float epsilon, float *y, int32_t n", stages
    )
