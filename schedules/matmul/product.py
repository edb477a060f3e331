"""The one tensor expression for a tile of a matrix product, and its schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import s_tir, te, tirx

from rowloom.schedules.matmul.lane_picking import ACTIVATION_EXTRAS, picking_tokens, scaled_in_order
from rowloom.schedules.matmul.winograd import winograd_intrinsic, winograd_product
from rowloom.schedules.matmul.zipping import unzipping_dots
from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import HALF_STEPS, OperandLayout
from rowloom.schedules.tir.intrinsics import in_registers, separate_start, sum_from
from rowloom.schedules.tir.lowering import Parameters, Stage, View
from rowloom.schedules.tir.vectors import Expr, convert


@dataclass(frozen=True)
class ColumnSplit:
    """Columns are `blocks` of `runs`, each of `chunks` that share a scale. Only `runs` must be a constant."""

    blocks: Expr
    runs: int
    chunks: Expr

    @classmethod
    def of(cls, operands: OperandLayout, runs: int = 1) -> "ColumnSplit":
        return cls(te.var("blocks"), runs, te.var("chunks") if operands.long else 1)


def weight_tensors(
    operands: OperandLayout, shape: ColumnSplit, vectors: int, lanes: int, prefix: str = ""
) -> list[Any]:
    """Codes, then the operand layout's extras."""
    word = Dot(operands.element).word
    outer = (shape.blocks, shape.runs)
    codes = te.placeholder((*outer, shape.chunks, vectors, operands.steps, lanes), word, f"{prefix}codes")
    extras = [
        te.placeholder((*outer, vectors, lanes), "float32", prefix + name) for name in operands.extra_names
    ]
    return [codes, *extras]


def panel_views(
    operands: OperandLayout, shape: ColumnSplit, lanes: int, pointer: str, prefix: str = ""
) -> dict[str, View]:
    """Each vector of rows lies `panel_stride` words from the last, with one run after another."""
    chunk, vector_stride = operands.steps * lanes, te.var("panel_stride")
    codes = shape.chunks * chunk
    run = operands.weight_words(shape.chunks) * lanes
    outer = (shape.runs * run, run)
    return {
        f"{prefix}codes": View(pointer, 0, (*outer, chunk, vector_stride, lanes, 1)),
        f"{prefix}later_codes": View(pointer, HALF_STEPS * lanes, (*outer, chunk, vector_stride, lanes, 1)),
        **{
            prefix + n: View(pointer, codes + i * lanes, (*outer, vector_stride, 1))
            for i, n in enumerate(operands.extra_names)
        },
    }


def activation_views(operands: OperandLayout, shape: ColumnSplit, tokens: Expr) -> dict[str, View]:
    """A tile of tokens keeps one run after another: every token's words, then every token's extras."""
    words = shape.chunks * tokens * operands.steps
    run = operands.activation_words(shape.chunks) * tokens
    outer = (shape.runs * run, run)
    return {
        "activation_words": View("activations", 0, (*outer, tokens * operands.steps, operands.steps, 1)),
        "later_words": View("activations", HALF_STEPS, (*outer, tokens * operands.steps, operands.steps, 1)),
        **{
            name: View("activations", words + i * tokens, (*outer, 1))
            for i, name in enumerate(ACTIVATION_EXTRAS)
        },
    }


def tile_product(
    operands: OperandLayout, shape: ColumnSplit, tokens: Expr, vectors: int, lanes: int, centred: bool
) -> Any:
    """sums[token, vector, lane] += weights times activations. Codes that are `centred` have no zero code."""
    dot, tile, outer = (
        Dot(operands.element, operands.largest),
        (tokens, vectors, lanes),
        (shape.blocks, shape.runs),
    )
    weights = weight_tensors(operands, shape, vectors, lanes)
    words = te.placeholder((*outer, shape.chunks, tokens, operands.steps), dot.word, "activation_words")
    before = te.placeholder(tile, "float32", "before")
    # Winograd's inner product takes both halves of a run in each step.
    steps = HALF_STEPS if operands.winograd_steps else operands.steps
    later = [
        te.placeholder(t.shape, t.dtype, f"later_{n}") for t, n in ((weights[0], "codes"), (words, "words"))
    ]
    block, run, chunk, step, item = (
        te.reduce_axis((0, extent), name)
        for name, extent in zip("brcsj", (*outer, shape.chunks, steps, operands.depth), strict=True)
    )

    def term(b: Expr, r: Expr, m: Expr, v: Expr, lane: Expr) -> Expr:
        w0, w1 = (half[b, r, chunk, v, step, lane] for half in (weights[0], later[0]))
        a0, a1 = (half[b, r, chunk, m, step] for half in (words, later[1]))
        return (
            winograd_product(operands.winograd_steps, w0, w1, a0, a1, step, item)
            if operands.winograd_steps
            else dot.product(w0, a0, item)
        )

    if not operands.summed_by_run:
        axes = (block, run, chunk, step, item)
        sums = te.compute(
            tile, lambda m, v, i: sum_from(before[m, v, i], term(block, run, m, v, i), axes), "sums"
        )
        return te.create_prim_func([*weights, words, before, sums])

    if not operands.integer:
        dots = te.compute((*outer, *tile), lambda *at: te.sum(term(*at), (chunk, step, item)), "dots")
        sums = te.compute(
            tile, lambda m, v, i: sum_from(before[m, v, i], dots[block, run, m, v, i], (block, run)), "sums"
        )
        return te.create_prim_func([*weights, words, before, sums])

    scales, starts, totals = (
        te.placeholder((*outer, tokens), dtype, f"activation_{name}")
        for name, dtype in (("scales", "float32"), ("starts", "int32"), ("totals", "float32"))
    )

    def integer_sum(b: Expr, r: Expr, m: Expr, v: Expr, lane: Expr) -> Expr:
        start = tirx.const(0, "int32") if centred else starts[b, r, m]
        return sum_from(start, term(b, r, m, v, lane), (chunk, step, item))

    def scaled_sum(m: Expr, v: Expr, lane: Expr) -> Expr:
        total, scale = convert("float32", dots[block, run, m, v, lane]), weights[1][block, run, v, lane]
        if operands.winograd_steps:
            value = (total * scale + weights[-1][block, run, v, lane]) * scales[block, run, m]
        else:
            value = total * (scale * scales[block, run, m])
        if operands.biased:
            value += weights[2][block, run, v, lane] * totals[block, run, m]
        return sum_from(before[m, v, lane], value, (block, run))

    dots = te.compute((*outer, *tile), integer_sum, "dots")
    return te.create_prim_func(
        [
            *weights,
            words,
            *later * bool(operands.winograd_steps),
            scales,
            starts,
            totals,
            before,
            te.compute(tile, scaled_sum, "sums"),
        ]
    )


def scheduled_product(
    target: Target,
    operands: OperandLayout,
    shape: ColumnSplit,
    tokens: int,
    vectors: int,
    *,
    centred: bool,
    fetched: Callable[[Expr, Expr], list[Expr]],
    steps: int | None = None,
    decoding: Callable[[Any, Parameters], Any] | None = None,
) -> Stage:
    """Keeps the tile in registers. Each turn of its loop fetches the addresses `fetched(turn, run)`.

    The inner loop turns every `steps` words. Without them, every index but the block's is a constant,
    as `decoding` needs.
    """
    sch = s_tir.Schedule(tile_product(operands, shape, tokens, vectors, target.lanes, centred))
    sums = sch.get_sblock("sums")
    if not operands.integer or 2 * tokens * vectors < target.registers:
        in_registers(sch, sch.get_loops(sch.cache_write(sums, 0, "local")))
    m, v, lane, block, run, *inner = sch.get_loops(sums)
    sch.reorder(block, run, m, v, lane)
    dots = sums
    if operands.summed_by_run:
        dots = sch.get_sblock("dots")
        sch.compute_at(dots, run, preserve_unit_loops=True)
        sch.set_scope(dots, 0, "local")
        in_registers(sch, (m, v, lane))
        m, v, lane, *inner = sch.get_loops(dots)[-6:]
    chunk, step, item = inner
    on_panel, steps = steps is not None, HALF_STEPS if operands.winograd_steps else steps or operands.steps
    step_group, step = sch.split(step, [None, steps])
    sch.reorder(chunk, step_group, m, v, lane, step, item)
    if operands.summed_by_run:
        in_registers(sch, sch.get_loops(separate_start(sch, dots, chunk))[-3:])
    in_registers(sch, sch.get_loops(separate_start(sch, sums, block))[-3:])
    if operands.winograd_steps:
        sch.tensorize(m, winograd_intrinsic(target, operands.winograd_steps, tokens, vectors))
    else:
        dot = Dot(operands.element, operands.largest, operands.zipped)
        sch.tensorize(m, tile_intrinsic(target, dot, tokens, vectors, steps, by_step=not on_panel))
    sch.unroll(run)

    position = 0
    for loop in map(sch.get, (block, run, chunk, step_group)):
        position = position * loop.extent + loop.loop_var
    addresses = fetched(position, sch.get(run).loop_var)
    function = prefetching(
        target, sch.mod["main"], sch.get(step_group).loop_var, addresses, level=1 + on_panel
    )
    return product_stage(
        target, operands, function, activation_views(operands, shape, tokens), tokens, decoding
    )


def product_stage(
    target: Target,
    operands: OperandLayout,
    function: Any,
    views: dict[str, View],
    tokens: int,
    decoding: Callable[[Any, Parameters], Any] | None,
) -> Stage:
    """A scheduled `tile_product`, whose register tile has so many `tokens`, with its sums in their place."""
    result = View("sums", 0, (te.var("sums_stride"), target.lanes, 1))

    def expand(body: Any, given: Parameters) -> Any:
        if operands.zipped:
            body = unzipping_dots(body, tokens)
        if operands.summed_by_run and target.primitives.picks_lanes:
            body = scaled_in_order(target, body)
            if operands.integer and tokens >= 4:
                body = picking_tokens(target, body, tokens)
        return decoding(body, given) if decoding else body

    return Stage(_chained(function), {"sums": result, "before": result, **views}, expand)


def _chained(function: Any) -> Any:
    """total + (a * b + c * d) as two fused multiply-adds, where it would be three operations."""

    def turned(add: Any) -> Any:
        return (
            (add.a + add.b.b) + add.b.a if add.ty.dtype == "float32" and isinstance(add.b, tirx.Add) else add
        )

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Add, turned)))
