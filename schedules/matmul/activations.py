"""Turning one token's activations into the operands that an operand layout multiplies."""

from typing import Any

from tvm import s_tir, te, tirx

from rowloom.schedules.matmul.product import ColumnSplit, activation_views
from rowloom.schedules.matmul.winograd import activation_offsets
from rowloom.schedules.matmul.zipping import PIECE, zipped_token
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout
from rowloom.schedules.tir.intrinsics import across_lanes, in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vectors import Expr, convert, nearest_integer, view_as

PARAMETERS = (
    "const float *x, void *activations, int32_t token, int32_t tokens, "
    "int32_t blocks, int32_t chunks, int32_t zero"
)


def prepare_kernel(target: Target, operands: OperandLayout) -> Kernel:
    """Fills in one `token` of a tile of `tokens`. `zero` is the weights' zero code."""
    shape, token = ColumnSplit.of(operands), te.var("token")
    x = te.placeholder((shape.blocks, shape.chunks, operands.run), "float32", "x")
    views = {}
    for name, view in activation_views(operands, shape, te.var("tokens")).items():
        if name.endswith("words"):  # seen as columns rather than as words
            block, _, chunk, slot, _ = (stride * operands.depth for stride in view.strides)
            plain = View(view.pointer, token * slot, (block, chunk, 1))
            views[name] = (
                zipped_token(token, te.var("tokens"), block, chunk, slot) if operands.zipped else plain
            )
        else:
            views[name] = View(view.pointer, view.offset + token, view.strides[:1])
    function = _quantized(operands, x) if operands.integer else _converted(target, operands, x)
    return Kernel("prepare", PARAMETERS, [Stage(function, views)])


def _converted(target: Target, operands: OperandLayout, x: Any) -> Any:
    narrow = target.primitives.float_to_bf16 if operands.element == "bf16" else lambda value: value
    words = te.compute(x.shape, lambda b, c, k: narrow(x[b, c, k]), "activation_words")
    sch = s_tir.Schedule(te.create_prim_func([x, words]))
    sch.vectorize(sch.get_loops(words.name)[-1])
    return sch.mod["main"]


def _quantized(operands: OperandLayout, x: Any) -> Any:
    """Bytes with one scale for each block, and the block's sum in the two forms that products need."""
    (blocks, chunks, _), zero = x.shape, te.var("zero")
    run, half, paired = operands.run, operands.run // 2, operands.winograd_steps * operands.depth

    def inverse(b: Expr) -> Expr:
        peak = view_as("float32", peaks[b])
        return tirx.Select(peak > 1e-35, operands.activation_limit / peak, tirx.const(0, "float32"))

    def code(b: Expr, c: Expr, k: Expr) -> Expr:
        return nearest_integer(x[b, c, k] * inverse(b))

    def scale(b: Expr) -> Expr:
        return view_as("float32", peaks[b]) * (1 / operands.activation_limit)

    def reduced(name: str, reducer: Any, term: Any, width: int) -> Any:
        chunk, column = te.reduce_axis((0, chunks)), te.reduce_axis((0, width))
        by_column = te.compute(
            (blocks, width), lambda b, k: reducer(term(b, chunk, k), axis=chunk), f"column_{name}"
        )
        return te.compute((blocks,), lambda b: reducer(by_column[b, column], axis=column), name)

    def stored(b: Expr, c: Expr, k: Expr) -> Expr:
        first, second = activation_offsets(operands)
        offset = tirx.Select(k % half < paired, tirx.Select(k < half, first, second), 0) if paired else 0
        return code(b, c, k) + offset

    def start(b: Expr, c: Expr, k: Expr) -> Expr:
        """What a column from each half adds to a product beyond its due."""
        first, second = activation_offsets(operands)
        low, high = code(b, c, k), code(b, c, k + half)
        return (low + high) * zero + tirx.Select(k < paired, (low + first) * (high + second), 0)

    # Magnitudes compare as integers, so that a NaN wins and reaches the result.
    peaks = reduced("peaks", te.max, lambda b, c, k: view_as("int32", x[b, c, k]) & 0x7FFFFFFF, run)
    sums, excess = reduced("sums", te.sum, code, run), reduced("excess", te.sum, start, half)
    if operands.zipped:
        words = te.compute(
            (blocks, chunks, run // (2 * PIECE), 2, PIECE),
            lambda b, c, v, h, k: convert("int8", code(b, c, (2 * v + h) * PIECE + k)),
            "activation_words",
        )
    else:
        words = te.compute(x.shape, lambda b, c, k: convert("int8", stored(b, c, k)), "activation_words")
    results = [
        words,
        te.compute((blocks,), scale, "activation_scales"),
        te.compute((blocks,), lambda b: -excess[b] if paired else sums[b] * -zero, "activation_starts"),
        te.compute((blocks,), lambda b: convert("float32", sums[b]) * scale(b), "activation_totals"),
    ]
    sch = s_tir.Schedule(te.create_prim_func([x, zero, *results]))
    block = sch.merge(*(sch.get_loops(result.name)[0] for result in results))
    in_registers(sch, sch.get_loops(words.name)[2:])
    for name in ["excess"] * bool(paired) + ["sums", "peaks"]:
        whole, by_column = sch.get_sblock(name), sch.get_sblock(f"column_{name}")
        for stage in (whole, by_column):
            sch.compute_at(stage, block, preserve_unit_loops=True)
            sch.set_scope(stage, 0, "local")
        column, chunk = sch.get_loops(by_column)[-2:]
        sch.reorder(chunk, column)
        in_registers(sch, [column])
        sch.decompose_reduction(by_column, chunk)
        column = sch.get_loops(whole)[-1]
        sch.decompose_reduction(whole, column)
        sch.tensorize(column, across_lanes("smax" if name == "peaks" else "add", int(sch.get(column).extent)))
    return sch.mod["main"]
