"""The kernels that read a decoded panel, whatever format it came from."""

from dataclasses import replace
from typing import Any

from tvm import s_tir, te, tirx

from rowloom.schedules.matmul.product import ColumnSplit, panel_views, scheduled_product, weight_tensors
from rowloom.schedules.matmul.streaming import copy_of
from rowloom.schedules.matmul.winograd import row_excess
from rowloom.schedules.matmul.zipping import zipping_codes
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import HALF_STEPS, OperandLayout, panel_fetch_lines
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vectors import Expr, convert, nearest_integer, shift_right, view_as

RECODE_PARAMETERS = (
    "const void *exact, void *panel, int32_t panel_stride, int32_t blocks, int32_t chunks, "
    "int32_t zero, int32_t low, int32_t high"
)
EVEN_BYTES = 0x00FF00FF
SIGN_BITS = -0x7F7F7F80


def multiply_kernel(target: Target, operands: OperandLayout, tokens: int, vectors: int, steps: int) -> Kernel:
    """For many tokens: one register tile over a panel, `steps` words in each turn of its loop."""
    shape = ColumnSplit.of(operands)
    size = 4 * tokens * (steps + operands.activation_extras * (not operands.rolls))  # of a turn's activations

    def fetched(turn: Expr, _: Expr) -> list[Expr]:
        """The next rows' stored weights, and the next tile: a block of tokens outgrows the L2 cache."""
        weights = prefetch_lines(turn, panel_fetch_lines(vectors * target.lanes, steps))
        if not target.primitives.prefetches_streams:
            return weights
        return weights + prefetch_lines(turn, -(-size // CACHE_LINE), "next_activations", size)

    stage = scheduled_product(
        target, operands, shape, tokens, vectors, centred=operands.centred, fetched=fetched, steps=steps
    )
    stage = replace(stage, views={**stage.views, **panel_views(operands, shape, target.lanes, "panel")})
    parameters = (
        "const void *panel, int32_t panel_stride, int32_t chunks, "
        "const void *activations, float *sums, int32_t sums_stride, int32_t blocks, "
        "int64_t prefetch_address, int64_t prefetch_stride, int64_t next_activations"
    )
    return Kernel("multiply", parameters, [stage], aliased=True)


def round_kernel(target: Target, exact: OperandLayout, requantized: OperandLayout) -> Kernel:
    """Rounds one vector of rows to bytes, with one scale for `chunks` units of columns.

    Codes lie in [low, high] once `zero` is taken from them.
    """
    lanes, per_unit = target.lanes, requantized.run // exact.run
    blocks, chunks, zero, low, high = map(te.var, ("blocks", "chunks", "zero", "low", "high"))
    codes, scales, *biases = weight_tensors(
        exact, ColumnSplit(blocks, chunks * per_unit, 1), 1, lanes, "exact_"
    )
    run = te.reduce_axis((0, chunks * per_unit))

    def bias(b: Expr, r: Expr, lane: Expr) -> Expr:
        return biases[0][b, r, 0, lane] if biases else 0.0

    def needed_scale(b: Expr, _: Expr, __: Expr, lane: Expr) -> Expr:
        ends = [
            scales[b, run, 0, lane] * convert("float32", code) + bias(b, run, lane) for code in (low, high)
        ]
        needed = te.max(te.max(*ends) * (1 / 127), te.min(*ends) * (-1 / 128))
        # As integers, so that a NaN wins.
        return te.max(view_as("int32", needed) & 0x7FFFFFFF, axis=run)

    def inverse(b: Expr, lane: Expr) -> Expr:
        scale = view_as("float32", new_scales[b, 0, 0, lane])
        return tirx.Select(scale > 1e-35, 256.0 / scale, tirx.const(0, "float32"))

    def factor(b: Expr, chunk: Expr, part: Expr, lane: Expr) -> Expr:
        return nearest_integer(scales[b, chunk * per_unit + part, 0, lane] * inverses[b, lane])

    def offset(b: Expr, chunk: Expr, part: Expr, lane: Expr) -> Expr:
        moved = nearest_integer(bias(b, chunk * per_unit + part, lane) * inverses[b, lane]) if biases else 0
        return _twice(moved + 0x8080 - (zero if exact.largest else 128) * factors[b, chunk, part, lane])

    def rounded_word(b: Expr, _: Expr, chunk: Expr, __: Expr, step: Expr, lane: Expr) -> Expr:
        """Two codes at a time, each in 16 bits with 8 of them after the point."""
        at = b, chunk, step // exact.steps, lane
        word = codes[b, chunk * per_unit + at[2], 0, 0, step % exact.steps, lane]
        word = word if exact.largest else word ^ SIGN_BITS
        even, odd = (
            view_as(
                "int32", view_as("uint32", half & EVEN_BYTES) * view_as("uint32", factors[at]) + offsets[at]
            )
            for half in (word, word >> 8)
        )
        unsigned = (shift_right(even, 8) & EVEN_BYTES) | (odd & ~EVEN_BYTES)
        return unsigned if requantized.largest else unsigned ^ SIGN_BITS

    new_scales = te.compute((blocks, 1, 1, lanes), needed_scale, "scales")
    inverses = te.compute((blocks, lanes), inverse, "inverses")
    factors = te.compute((blocks, chunks, per_unit, lanes), factor, "factors")
    offsets = te.compute(factors.shape, offset, "offsets")
    words = te.compute((blocks, 1, chunks, 1, requantized.steps, lanes), rounded_word, "codes")
    sch = s_tir.Schedule(te.create_prim_func([codes, scales, *biases, new_scales, words, zero, low, high]))
    peak = sch.get_sblock("scales")
    block, _, chunk, *inner = sch.get_loops("codes")
    in_registers(sch, inner)
    for name, loop, depth in (("offsets", chunk, 2), ("factors", chunk, 2), ("inverses", block, 1)):
        sch.compute_at(sch.get_sblock(name), loop, preserve_unit_loops=True)
        sch.set_scope(sch.get_sblock(name), 0, "local")
        in_registers(sch, sch.get_loops(name)[-depth:])
    lane, reduced = sch.get_loops(peak)[-2:]
    sch.reorder(reduced, lane)
    sch.vectorize(lane)
    sch.decompose_reduction(peak, reduced)
    views = {
        **panel_views(exact, ColumnSplit(blocks, chunks * per_unit, 1), lanes, "exact", "exact_"),
        **panel_views(requantized, ColumnSplit(blocks, 1, chunks), lanes, "panel"),
    }
    stage = Stage(sch.mod["main"], views, zipping_codes if requantized.zipped else None)
    return Kernel("round", RECODE_PARAMETERS, [stage], aliased=True)


def copy_kernel(target: Target, exact: OperandLayout, operands: OperandLayout) -> Kernel:
    """Copies one vector of rows, and zips it or adds the corrections that Winograd's identity needs."""
    shape, zero = ColumnSplit.of(operands), te.var("zero")
    given = codes, scales, *_ = weight_tensors(exact, shape, 1, target.lanes, "exact_")

    def correction(b: Expr, r: Expr, v: Expr, lane: Expr) -> Expr:
        halves = [
            [codes[b, r, 0, v, s + half, lane] for half in (0, HALF_STEPS)]
            for s in range(operands.winograd_steps)
        ]
        return (
            convert("float32", sum(row_excess(operands, *words) for words in halves))
            * -1.0
            * scales[b, r, v, lane]
        )

    def signed(*at: Expr) -> Expr:
        """Codes are under 128, so no byte carries into the next."""
        raised = view_as("uint32", codes[at]) + _twice((128 - zero) * 0x101)
        return view_as("int32", raised) ^ SIGN_BITS

    results = [copy_of(tensor, tensor.name.removeprefix("exact_")) for tensor in given]
    if exact.largest and not operands.largest:
        results[0] = te.compute(codes.shape, signed, "codes")
    if operands.winograd_steps:
        results.append(te.compute(scales.shape, correction, "corrections"))
    sch = s_tir.Schedule(te.create_prim_func([*given, *results, zero]))
    for result in results:
        in_registers(sch, sch.get_loops(result.name)[1:])
    sch.merge(*(sch.get_loops(result.name)[0] for result in results))
    views = {
        **panel_views(exact, shape, target.lanes, "exact", "exact_"),
        **panel_views(operands, shape, target.lanes, "panel"),
    }
    stage = Stage(sch.mod["main"], views, zipping_codes if operands.zipped else None)
    return Kernel("copy", RECODE_PARAMETERS, [stage])


def _twice(half: Expr) -> Expr:
    return view_as("uint32", half) * tirx.const(0x10001, "uint32")


def expand_kernel(target: Target, operands: OperandLayout) -> Kernel:
    """Writes one row of a panel as floats. `panel` points at the row's first word."""
    shape, zero = ColumnSplit.of(operands), te.var("zero")
    codes, *extras = weight_tensors(operands, shape, 1, 1)

    def weight(b: Expr, step: Expr, j: Expr) -> Any:
        word = codes[b, 0, 0, 0, step, 0]
        if not operands.integer:
            return word if operands.element == "f32" else view_as("float32", (word >> 16 * j) << 16)
        byte = (word << 24 - 8 * j) >> 24
        value = extras[0][b, 0, 0, 0] * convert(
            "float32", byte if operands.largest is None else (byte & 255) - zero
        )
        return value + extras[1][b, 0, 0, 0] if operands.biased else value

    sch = s_tir.Schedule(
        te.create_prim_func(
            [codes, *extras, zero, te.compute((shape.blocks, operands.steps, operands.depth), weight, "y")]
        )
    )
    in_registers(sch, sch.get_loops("y")[1:])
    stage = Stage(sch.mod["main"], {**panel_views(operands, shape, target.lanes, "panel"), "y": View("y")})
    return Kernel(
        "expand", "const void *panel, int32_t panel_stride, float *y, int32_t blocks, int32_t zero", [stage]
    )
