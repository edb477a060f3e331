"""The running softmax. Scores are in powers of two, and a row is one query.

A row's state is its peak (the highest score so far), the total of its weights `2 ** (score - peak)`, and
the sums of its weighted values. Positions and pages that a row does not see leave every bit of it as it is.
"""

import math
from collections.abc import Callable
from operator import add
from typing import Any

from tvm import te, tirx

from rowloom.schedules.attention.rows import map_rows, reduce_rows
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import CODE_NORM
from rowloom.schedules.tiles.settings import AttentionTiles
from rowloom.schedules.tir.functions import ROUNDER, capped, rough_exp2
from rowloom.schedules.tir.lowering import Kernel, Loop, Stage, View
from rowloom.schedules.tir.vector_loops import Reductions, elementwise, scalar, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr, convert, view_as

LOG2_E = math.log2(math.e)
LEAST_LENGTH = 1e-18  # keeps a scale above zero, so that it can divide
ZERO = tirx.const(0, "float32")
HIDDEN = tirx.const(float("-inf"), "float32")  # the score of a position that a row does not see


def softmax_kernels(target: Target, tiles: AttentionTiles) -> list[Kernel]:
    return [_cap(target), _weigh(target, tiles), _merge(target), _output(target)]


def length_of(square: Expr) -> Expr:
    return te.sqrt(square + LEAST_LENGTH**2)


def nearest_code(value: Expr) -> Expr:
    return convert("int16", view_as("int32", value + ROUNDER))


def _cap(target: Target) -> Kernel:
    n, cap = te.var("n", "int32"), te.var("cap", "float32")
    scores = vector("scores", n)
    stages = elementwise(lambda i: capped(scores(i), cap * LOG2_E), n, [target.lanes], to="scores")
    return Kernel("attention_cap", "float *scores, int32_t n, float cap", stages)


def _weigh(target: Target, tiles: AttentionTiles) -> Kernel:
    """Turn a tile's scores into the codes and scales of its values' weights, and update its peaks and totals.

    `decays` gets the factor for each row's sums so far. Each stage goes over all rows, so that the CPU
    overlaps one row's latencies with the next one's.
    """
    rows, n, lanes, page = te.var("rows", "int32"), te.var("n", "int32"), target.lanes, tiles.attention_page
    scores = te.placeholder((rows, page), "float32", "scores")  # and later the weights
    peaks, decays, scales = (vector(name, rows) for name in ("peaks", "decays", "scales"))

    def for_each_row(element: Callable[[Expr], Expr], to: str) -> list[Stage]:
        return elementwise(element, rows, (4, 2, 1), to)

    def code(row: Expr, i: Expr) -> Expr:
        return nearest_code(scores(row, i) * (1.0 / scales(row)))

    stages: list[Stage | Loop] = [
        # For now, `scales` holds the new peaks.
        reduce_rows(lambda row, i: scores(row, i), rows, n, lanes, te.max, HIDDEN, "scales"),
        *for_each_row(lambda row: te.max(scales(row), peaks(row)), "scales"),
        *for_each_row(lambda row: rough_exp2(peaks(row) - scales(row)), "decays"),
        *for_each_row(lambda row: scales(row), "peaks"),
        Loop("row", "rows", [_weights_of_row(target, page, peaks, decays)]),
        *for_each_row(lambda row: length_of(scales(row)) * (1 / CODE_NORM), "scales"),
        *map_rows(code, rows, n, lanes, "codes", page),
    ]
    parameters = (
        "float *scores, const float *value_scales, int32_t rows, int32_t n, float *peaks, float *totals, "
        "float *decays, int16_t *codes, float *scales"
    )
    return Kernel("attention_weigh", parameters, stages)


def _weights_of_row(target: Target, page: int, peaks: Any, decays: Any) -> Stage:
    """Replace a row's scores with weights, add to its total, and put their sum of squares in `scales`."""
    row, n, lanes, reductions = te.var("row", "int32"), te.var("n", "int32"), target.lanes, Reductions()
    scores, value_scales, totals = vector("scores", n), vector("value_scales", n), vector("totals", row + 1)
    shape = (n // lanes, lanes)
    powers = te.compute(shape, lambda k, lane: rough_exp2(scores[k * lanes + lane] - peaks(row)), "powers")

    def weight(k: Expr, lane: Expr) -> Expr:
        # The scale of a hidden position may be anything, even NaN.
        weighted = powers(k, lane) * value_scales[k * lanes + lane]
        return tirx.Select(powers(k, lane) == ZERO, ZERO, weighted)

    total, square = (
        reductions.fold(reductions.along(term, *shape, add, ZERO), add)(0)
        for term in (lambda k, lane: powers(k, lane), lambda k, lane: weight(k, lane) * weight(k, lane))
    )
    views = {
        "scores": View("scores", row * page),
        "weights": View("scores", row * page),
        "total": View("totals", row),
        "square": View("scales", row),
    }
    return reductions.stage(
        te.compute(shape, weight, "weights"),
        scalar("total", totals(row) * decays(row) + total),
        scalar("square", square),
        views=views,
        source="powers",
    )


def _merge(target: Target) -> Kernel:
    """Add the rows' states over other positions to their own. `decays` is scratch for 2 floats a row."""
    rows, n, widths = te.var("rows", "int32"), te.var("n", "int32"), (target.lanes, 1)
    names = ("peaks", "totals", "other_peaks", "other_totals")
    peaks, totals, other_peaks, other_totals = (vector(name, rows) for name in names)
    sums, other_sums = (te.placeholder((rows, n), "float32", name) for name in ("sums", "other_sums"))
    decays = te.placeholder((2, rows), "float32", "decays")

    def peak(row: Expr) -> Expr:
        return te.max(peaks(row), other_peaks(row))

    def merged(row: Expr, own: Expr, other: Expr) -> Expr:
        return own * decays(0, row) + other * decays(1, row)

    def merged_sum(row: Expr, i: Expr) -> Expr:
        return merged(row, sums(row, i), other_sums(row, i))

    stages = [
        *elementwise(lambda r: rough_exp2(peaks(r) - peak(r)), rows, widths, to="decays"),
        *elementwise(lambda r: rough_exp2(other_peaks(r) - peak(r)), rows, widths, to="decays", offset=rows),
        *elementwise(peak, rows, widths, to="peaks"),
        *elementwise(lambda r: merged(r, totals(r), other_totals(r)), rows, widths, to="totals"),
        *map_rows(merged_sum, rows, n, target.lanes, "sums"),
    ]
    parameters = (
        "float *sums, float *peaks, float *totals, const float *other_sums, const float *other_peaks, "
        "const float *other_totals, int32_t rows, int32_t n, float *decays"
    )
    return Kernel("attention_merge", parameters, stages)


def _output(target: Target) -> Kernel:
    """A row's result. `sink` is one more score, in natural units. A row that saw nothing gives zeros."""
    n = te.var("n", "int32")
    peak, total, sink = (te.var(name, "float32") for name in ("peak", "total", "sink"))
    sums, factor = vector("sums", n), vector("factor", 1)
    highest = te.max(peak, sink * LOG2_E)
    sink_weight = rough_exp2(sink * LOG2_E - highest)
    share = 1.0 / (total + sink_weight / rough_exp2(peak - highest))
    stages = [
        Stage(schedule_of(scalar("factor", tirx.Select(total == ZERO, ZERO, share))).mod["main"]),
        *elementwise(lambda i: sums(i) * factor(0), n, (target.lanes, 1)),
    ]
    parameters = "const float *sums, float peak, float total, float sink, float *y, int32_t n"
    return Kernel("attention_output", parameters, stages, scalars={"factor": "float32"})
