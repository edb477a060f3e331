"""The steps of tiled attention. templates/attention/attention_tile.c.j2 runs them for each page of the cache.

Queries, keys, values and softmax weights are int16 codes with a scale for each vector, because most CPUs
multiply those twice as fast as floats. Scores are in powers of two.
"""

from collections.abc import Callable, Mapping
from operator import add
from typing import Any

from tvm import te, tirx

from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines, prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.settings import AttentionTiles
from rowloom.schedules.tir.functions import ROUNDER, rough_exp2
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vector_loops import Reductions, elementwise, runs, scalar, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr, convert, view_as

LONGEST_PAGE = 256  # past it, a page's weighted values could overflow 32 bits

_DOT = Dot("int16")
_ZERO = tirx.const(0, "float32")


def attention_kernels(target: Target, tiles: AttentionTiles) -> list[Kernel]:
    vectors, page = tiles.attention_vectors, tiles.attention_page
    if vectors.bit_count() != 1 or page % max(16, vectors * target.lanes) or page > LONGEST_PAGE:
        raise ValueError(f"attention needs 2^k vectors that tile a page of at most {LONGEST_PAGE}: {tiles}")
    return [
        _rope("rope_adjacent", target, adjacent=True),
        _rope("rope_neox", target, adjacent=False),
        _largest_square(target),
        _quantize(target),
        _scores(target, tiles),
        _peak(target),
        _weigh(target),
        _mix(target, tiles),
        _shares(target),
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


def _largest_square(target: Target) -> Kernel:
    n, reductions = te.var("n", "int32"), Reductions()
    x = vector("x", n)
    # Compared as integers, NaN is the largest.
    bits = reductions.reduce(
        lambda i: view_as("int32", x(i)) & 0x7FFFFFFF, n, [target.lanes], te.max, tirx.const(0, "int32")
    )
    largest = view_as("float32", bits)
    stage = reductions.stage(scalar("result", largest * largest))
    return Kernel("largest_square", "const float *x, int32_t n, float *result", [stage])


def _quantize(target: Target) -> Kernel:
    """`codes * scale = x * factor`, where a length of `sqrt(square)` becomes `limit`."""
    n = te.var("n", "int32")
    x = vector("x", n)
    square, limit, factor = (te.var(name, "float32") for name in ("square", "limit", "factor"))
    length = te.sqrt(square + 1e-36)

    def code(i: Expr) -> Expr:
        return convert("int16", view_as("int32", x(i) * (limit / length) + ROUNDER))

    stages = [
        Stage(schedule_of(scalar("scale", length * (factor / limit))).mod["main"]),
        *elementwise(code, n, [target.lanes], to="codes"),
    ]
    parameters = (
        "const float *x, int32_t n, float square, float limit, float factor, int16_t *codes, float *scale"
    )
    return Kernel("quantize_int16", parameters, stages)


def _product(
    target: Target,
    rows: int,
    vectors: int,
    first: Expr,
    strips: Expr,
    finish: Callable[..., Expr],
    views: Mapping[str, View],
) -> Stage:
    """`result[row, column] = finish(codes[row] . cached[column], row, column)`, if there are `rows` rows.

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

    def finished(strip: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
        column = (strip * vectors + v) * lanes + lane
        return finish(convert("float32", dots(strip, row, v, lane)), row, column)

    dots = te.compute((strips, rows, vectors, lanes), dot, "dots")
    sch = schedule_of(te.compute(dots.shape, finished, "result"))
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

    def finish(dot: Expr, row: Expr, position: Expr) -> Expr:
        return dot * key_scales[position] * scales[row]

    stages = [
        _product(target, rows, vectors, 0, n // (vectors * lanes), finish, views)
        for rows in range(1, tiles.attention_rows + 1)
    ]
    parameters = (
        "const int16_t *cached, const float *key_scales, int32_t n, const int16_t *codes, "
        "const float *scales, int32_t rows, int32_t steps, float *scores, "
        "int64_t prefetch_address, int64_t prefetch_stride"
    )
    return Kernel("attention_scores", parameters, stages)


def _peak(target: Target) -> Kernel:
    """Raise a row's peak to its new scores, and say by what factor its sums so far decay."""
    n, reductions = te.var("n", "int32"), Reductions()
    scores, before = vector("scores", n), te.var("before", "float32")
    peak = reductions.reduce(lambda i: scores(i), n, [target.lanes], te.max, before)
    stage = reductions.stage(scalar("peak", peak), scalar("decay", rough_exp2(before - peak)))
    parameters = "const float *scores, int32_t n, float before, float *peak, float *decay"
    return Kernel("attention_peak", parameters, [stage])


def _weigh(target: Target) -> Kernel:
    """Turn a row's scores into the weights of the values' codes, and add to the softmax's denominator."""
    n, lanes, reductions = te.var("n", "int32"), target.lanes, Reductions()
    scores, value_scales = vector("before_scores", n), vector("value_scales", n)
    peak, decay, before = (te.var(name, "float32") for name in ("peak", "decay", "before"))
    shape = (n // lanes, lanes)
    powers = te.compute(shape, lambda k, lane: rough_exp2(scores[k * lanes + lane] - peak), "powers")

    def weight(k: Expr, lane: Expr) -> Expr:
        return powers(k, lane) * value_scales[k * lanes + lane]

    total, square = (
        reductions.fold(reductions.along(term, *shape, add, _ZERO), add)(0)
        for term in (lambda k, lane: powers(k, lane), lambda k, lane: weight(k, lane) * weight(k, lane))
    )
    stage = reductions.stage(
        te.compute(shape, weight, "scores"),
        scalar("total", before * decay + total),
        scalar("square", square),
        views={"before_scores": View("scores")},
        source="powers",
    )
    parameters = (
        "float *scores, const float *value_scales, int32_t n, float peak, float decay, float before, "
        "float *total, float *square"
    )
    return Kernel("attention_weigh", parameters, [stage])


def _mix(target: Target, tiles: AttentionTiles) -> Kernel:
    """Decay the rows' sums, of n elements each, and add the weighted values."""
    n, lanes, words = te.var("n", "int32"), target.lanes, tiles.attention_page // 2
    scales, decays = vector("scales", tiles.attention_rows), vector("decays", tiles.attention_rows)
    before = te.placeholder((tiles.attention_rows, n), "float32", "before")

    def stage(rows: int, vectors: int, start: Expr, strips: Expr) -> Stage:
        views = {
            "cached": View("cached", start, (vectors * lanes, lanes, n, 1)),
            "codes": View("codes", 0, (words, 1)),
            "before": View("sums"),
            "result": View("sums", start, (vectors * lanes, n, lanes, 1)),
        }

        def finish(dot: Expr, row: Expr, column: Expr) -> Expr:
            return before[row, start + column] * decays[row] + dot * scales[row]

        return _product(target, rows, vectors, start // lanes, strips, finish, views)

    # Heads are padded to 16 elements.
    widths = sorted({tiles.attention_vectors * lanes, min(16, tiles.attention_vectors * lanes)}, reverse=True)
    stages = [
        stage(rows, width // lanes, start, strips)
        for rows in range(1, tiles.attention_rows + 1)
        for start, strips, width in runs(n, widths)
    ]
    parameters = (
        "const int16_t *cached, int32_t n, const int16_t *codes, const float *scales, const float *decays, "
        "int32_t rows, int32_t steps, float *sums, int64_t prefetch_address, int64_t prefetch_stride"
    )
    return Kernel("attention_mix", parameters, stages)


def _shares(target: Target) -> Kernel:
    """What the sums of each piece of the context count for, given the pieces' peaks and the highest."""
    n, peak = te.var("n", "int32"), te.var("peak", "float32")
    peaks = vector("peaks", n)
    stages = elementwise(lambda i: rough_exp2(peaks(i) - peak), n, (target.lanes, 1))
    return Kernel("attention_shares", "const float *peaks, float peak, float *y, int32_t n", stages)
