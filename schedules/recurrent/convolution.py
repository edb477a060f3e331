"""The short convolution over tokens, in which each channel has taps of its own."""

from collections.abc import Callable

from tvm import te

from rowloom.schedules.targets import Target
from rowloom.schedules.tir.functions import named, silu
from rowloom.schedules.tir.lowering import Kernel, Loop, Stage, View
from rowloom.schedules.tir.vector_loops import reduction_widths, runs, schedule_of
from rowloom.schedules.tir.vectors import Expr


def convolution_kernels(target: Target) -> list[Kernel]:
    return [_convolve(target, "convolve", lambda x: x), _convolve(target, "convolve_silu", silu)]


def _convolve(target: Target, name: str, activation: Callable[[Expr], Expr]) -> Kernel:
    """`y[token] = activation(sum of x[token + tap] * weights[tap])` in n channels. Strides count floats."""
    n, taps, token, x_stride, weights_stride, y_stride = (
        te.var(each, "int32") for each in ("n", "taps", "token", "x_stride", "weights_stride", "y_stride")
    )

    def stage(start: Expr, count: Expr, width: int) -> Stage:
        x, weights = (te.placeholder((taps, count, width), "float32", each) for each in ("x", "weights"))
        tap = te.reduce_axis((0, taps), "tap")
        sums = te.compute((count, width), lambda k, i: te.sum(x(tap, k, i) * weights(tap, k, i), tap), "sums")
        sch = schedule_of(te.compute(sums.shape, lambda k, i: named(sums(k, i), activation), "y"))
        k, lane, tap_loop = sch.get_loops("sums")
        sch.reverse_compute_at("y", k, preserve_unit_loops=True)
        sch.set_scope("sums", 0, "local")
        sch.reorder(tap_loop, lane)
        sch.vectorize(lane)
        for block in ("y", sch.decompose_reduction("sums", tap_loop)):
            sch.vectorize(sch.get_loops(block)[-1])
        views = {
            "x": View("x", token * x_stride + start, (x_stride, width, 1)),
            "weights": View("weights", start, (weights_stride, width, 1)),
            "y": View("y", token * y_stride + start),
        }
        return Stage(sch.mod["main"], views)

    stages = [stage(*run) for run in runs(n, reduction_widths(target.lanes))]
    parameters = (
        "const float *x, int32_t x_stride, const float *weights, int32_t weights_stride, int32_t taps, "
        "float *y, int32_t y_stride, int32_t tokens, int32_t n"
    )
    return Kernel(name, parameters, [Loop("token", "tokens", stages)])
