"""Hiding positions from a query: those outside a range, or as a caller's mask of 16-bit floats says."""

from operator import add

from tvm import te, tirx

from rowloom.schedules.attention.softmax import HIDDEN, LOG2_E
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.lowering import Kernel
from rowloom.schedules.tir.vector_loops import Reductions, elementwise, scalar, vector
from rowloom.schedules.tir.vectors import Expr, constant, convert

_HIDING = constant(0xFC00, "uint16")  # minus infinity, in a mask


def mask_kernels(target: Target) -> list[Kernel]:
    return [_hide(target), _add_mask(target), _mask_range(target)]


def _hide(target: Target) -> Kernel:
    """Hide the scores outside [begin, end)."""
    n, begin, end = (te.var(name, "int32") for name in ("n", "begin", "end"))
    scores = vector("scores", n)

    def shown(i: Expr) -> Expr:
        return tirx.Select(tirx.all(begin <= i, i < end), scores(i), HIDDEN)

    stages = elementwise(shown, n, [target.lanes], to="scores")
    return Kernel("attention_hide", "float *scores, int32_t n, int32_t begin, int32_t end", stages)


def _add_mask(target: Target) -> Kernel:
    n = te.var("n", "int32")
    scores, mask = vector("scores", n), vector("mask", n, "uint16")

    def masked(i: Expr) -> Expr:
        biased = scores(i) + target.primitives.half_to_float(mask(i)) * LOG2_E
        return tirx.Select(mask(i) == _HIDING, HIDDEN, biased)  # a hidden score may be NaN

    stages = elementwise(masked, n, (target.lanes, 1), to="scores")
    return Kernel("attention_add_mask", "float *scores, const uint16_t *mask, int32_t n", stages)


def _mask_range(target: Target) -> Kernel:
    """The range [begin, end) outside which a page's mask hides all, and the number of its zeros."""
    n, reductions, widths = te.var("n", "int32"), Reductions(), (2 * target.lanes, 1)
    mask = vector("mask", n, "uint16")
    zero, one, past = constant(0, "int16"), constant(1, "int16"), constant(0x7FFF, "int16")

    def if_shown(i: Expr, index: Expr, otherwise: Expr) -> Expr:
        return tirx.Select(mask(i) == _HIDING, otherwise, convert("int16", index))

    def is_zero(i: Expr) -> Expr:
        return tirx.Select(mask(i) == constant(0, "uint16"), one, zero)

    results = {
        "begin": reductions.reduce(lambda i: if_shown(i, i, past), n, widths, te.min, past),
        "end": reductions.reduce(lambda i: if_shown(i, i + 1, zero), n, widths, te.max, zero),
        "zeros": reductions.reduce(is_zero, n, widths, add, zero),
    }
    stage = reductions.stage(*(scalar(name, convert("int32", value)) for name, value in results.items()))
    parameters = "const uint16_t *mask, int32_t n, int32_t *begin, int32_t *end, int32_t *zeros"
    return Kernel("attention_mask_range", parameters, [stage])
