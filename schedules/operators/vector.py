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
    return [*_elementwise_kernels(target), *_reduction_kernels(target)]


def _elementwise_kernels(target: Target) -> list[Kernel]:
    n = te.var("n", "int64")
    x, other = vector("x", n), vector("other", n)
    value = te.var("value", "float32")

    def kernel(name: str, extra: str, element: Callable[[Expr], Expr], result: str = "float") -> Kernel:
        parameters = f"const float *x, {extra}{result} *y, int64_t n"
        return Kernel(name, parameters, elementwise(element, n, (target.lanes, 1)), aliased=True)

    return [
        kernel("vector_divide", "float value, ", lambda i: x(i) * (1.0 / value)),
        kernel("vector_add_scaled", "float value, const float *other, ", lambda i: x(i) * value + other(i)),
        kernel("f32_to_bf16", "", lambda i: target.primitives.float_to_bf16(x(i)), "uint16_t"),
    ]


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

    lowest = tirx.const(float("-inf"), "float32")
    return [
        kernel("vector_max", "const float *a", lambda r: r.reduce(lambda i: a(i), n, widths, te.max, lowest)),
        kernel(
            "dot_f32", "const float *a, const float *b", lambda r: r.total(lambda i: a(i) * b(i), n, widths)
        ),
        kernel(
            "dot_bf16", "const uint16_t *a, const uint16_t *b", dot_bf16, a_pairs=View("a"), b_pairs=View("b")
        ),
    ]
