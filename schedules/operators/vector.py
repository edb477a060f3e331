"""Kernels on float vectors of any length, which the C API and the drivers call and models do not."""

from collections.abc import Callable
from operator import add

from tvm import te, tirx

from rowloom.schedules.microkernel.dots import Dot
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.lowering import Kernel, View
from rowloom.schedules.tir.vector_loops import Reductions, elementwise, reduction_widths, scalar, vector
from rowloom.schedules.tir.vectors import Expr, convert, view_as


def operator_kernels(target: Target) -> list[Kernel]:
    return [_f32_to_bf16(target), *_reduction_kernels(target)]


def _f32_to_bf16(target: Target) -> Kernel:
    n = te.var("n", "int64")
    x = vector("x", n)
    stages = elementwise(lambda i: target.primitives.float_to_bf16(x(i)), n, (target.lanes, 1))
    return Kernel("f32_to_bf16", "const float *x, uint16_t *y, int64_t n", stages, aliased=True)


def _reduction_kernels(target: Target) -> list[Kernel]:
    n = te.var("n", "int64")
    a, b = vector("a", n), vector("b", n)
    widths = reduction_widths(target.lanes)

    def kernel(name: str, inputs: str, result: Callable[[Reductions], Expr], **views: View) -> Kernel:
        reductions = Reductions()
        stage = reductions.stage(scalar("result", result(reductions)), views=views)
        return Kernel(name, f"{inputs}, int64_t n, float *result", [stage])

    def dot_bf16(reductions: Reductions) -> Expr:
        left, right = (vector(name, n // 2, "int32") for name in ("a_pairs", "b_pairs"))
        pairs = reductions.total(
            lambda i: add(*(Dot("bf16").product(left(i), right(i), j) for j in (0, 1))), n // 2, widths
        )
        last = [view_as("float32", convert("int32", vector(name, n, "uint16")(n - 1)) << 16) for name in "ab"]
        return tirx.if_then_else(n % 2 == 1, pairs + last[0] * last[1], pairs)

    return [
        kernel(
            "dot_f32", "const float *a, const float *b", lambda r: r.total(lambda i: a(i) * b(i), n, widths)
        ),
        kernel(
            "dot_bf16", "const uint16_t *a, const uint16_t *b", dot_bf16, a_pairs=View("a"), b_pairs=View("b")
        ),
    ]
