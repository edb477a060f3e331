"""Attention's two products, for a register tile of queries and one page: with its keys, and with its values.

Both multiply int16 codes, which most CPUs do twice as fast as floats. Integer sums are exact, so a query's
result does not depend on the tile that it is in.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tvm import te, tirx

from rowloom.schedules.attention.sizes import HEAD_PADDING
from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines, prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.settings import AttentionTiles
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vector_loops import runs, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr, convert

_DOT = Dot("int16")


def product_kernels(target: Target, tiles: AttentionTiles) -> list[Kernel]:
    return [_scores(target, tiles), _weighted_values(target, tiles)]


def _product(
    target: Target,
    rows: int,
    vectors: int,
    first: Expr,
    strips: Expr,
    epilogue: Callable[..., Expr],
    views: Mapping[str, View],
) -> Stage:
    """`result[row, column] = epilogue(codes[row] . cached[column], row, column)`, if there are `rows` rows.

    A strip is the `vectors` vectors of columns that one register tile covers. The first is vector
    `first` of all that the kernel reads, which tells how far its prefetching has come.
    """
    lanes, steps = target.lanes, te.var("steps", "int32")
    cached = te.placeholder((strips, vectors, steps, lanes), "int32", "cached")
    codes = te.placeholder((rows, steps), "int32", "codes")
    step, unit, j = (te.reduce_axis((0, n)) for n in (steps, 1, _DOT.depth))

    def dot(strip: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
        at = step + unit  # the intrinsic has a loop over steps, but more than one at a time invites spills
        return te.sum(_DOT.product(cached[strip, v, at, lane], codes[row, at], j), axis=[step, unit, j])

    def result(strip: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
        column = (strip * vectors + v) * lanes + lane
        return epilogue(convert("float32", dots(strip, row, v, lane)), row, column)

    dots = te.compute((strips, rows, vectors, lanes), dot, "dots")
    sch = schedule_of(te.compute(dots.shape, result, "result"))
    strip, *tile, step, _, _ = sch.get_loops("dots")
    sch.reverse_compute_at("result", strip, preserve_unit_loops=True)
    sch.set_scope("dots", 0, "local")
    sch.reorder(step, *tile)
    in_registers(sch, sch.get_loops("result")[1:][-3:])
    in_registers(sch, sch.get_loops(sch.decompose_reduction("dots", step))[1:])
    sch.tensorize(tile[0], tile_intrinsic(target, _DOT, rows, vectors, 1))

    def only_for_these_rows(body: Any, parameters: Mapping[str, Expr]) -> Any:
        return tirx.IfThenElse(parameters["rows"] == rows, body, None)

    turn = sch.get(step).loop_var
    position = (sch.get(strip).loop_var * steps + turn) * vectors + first * steps
    function = prefetching(
        target, sch.mod["main"], turn, prefetch_lines(position, max(1, vectors * lanes * 4 // CACHE_LINE))
    )
    return Stage(function, views, only_for_these_rows)


def _scores(target: Target, tiles: AttentionTiles) -> Kernel:
    """Queries times the keys of n positions, a whole number of strips."""
    n, lanes, vectors = te.var("n", "int32"), target.lanes, tiles.attention_vectors
    key_scales, scales = vector("key_scales", n), vector("scales", tiles.attention_rows)
    views = {"result": View("scores", 0, (vectors * lanes, tiles.attention_page, lanes, 1))}

    def epilogue(dot: Expr, row: Expr, position: Expr) -> Expr:
        return dot * key_scales[position] * scales[row]

    stages = [
        _product(target, rows, vectors, 0, n // (vectors * lanes), epilogue, views)
        for rows in range(1, tiles.attention_rows + 1)
    ]
    parameters = (
        "const int16_t *cached, const float *key_scales, int32_t n, const int16_t *codes, "
        "const float *scales, int32_t rows, int32_t steps, float *scores, "
        "int64_t prefetch_address, int64_t prefetch_stride"
    )
    return Kernel("attention_scores", parameters, stages)


def _weighted_values(target: Target, tiles: AttentionTiles) -> Kernel:
    """Decay the rows' sums, of n elements each, and add the weighted values."""
    n, lanes, words = te.var("n", "int32"), target.lanes, tiles.attention_page // 2
    scales, decays = vector("scales", tiles.attention_rows), vector("decays", tiles.attention_rows)
    before = te.placeholder((tiles.attention_rows, n), "float32", "before")
    channel_scales = vector("channel_scales", n)

    def stage(rows: int, vectors: int, start: Expr, strips: Expr) -> Stage:
        views = {
            "cached": View("cached", start, (vectors * lanes, lanes, n, 1)),
            "codes": View("codes", 0, (words, 1)),
            "before": View("sums"),
            "result": View("sums", start, (vectors * lanes, n, lanes, 1)),
        }

        def epilogue(dot: Expr, row: Expr, column: Expr) -> Expr:
            scale = scales[row] * channel_scales[start + column]
            return before[row, start + column] * decays[row] + dot * scale

        return _product(target, rows, vectors, start // lanes, strips, epilogue, views)

    tile_width = tiles.attention_vectors * lanes
    widths = sorted({tile_width, min(HEAD_PADDING, tile_width)}, reverse=True)
    stages = [
        stage(rows, width // lanes, start, strips)
        for rows in range(1, tiles.attention_rows + 1)
        for start, strips, width in runs(n, widths)
    ]
    parameters = (
        "const int16_t *cached, const float *channel_scales, int32_t n, const int16_t *codes, "
        "const float *scales, const float *decays, int32_t rows, int32_t steps, float *sums, "
        "int64_t prefetch_address, int64_t prefetch_stride"
    )
    return Kernel("attention_values", parameters, stages)
