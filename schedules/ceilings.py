"""Kernels that do nothing but multiply, or nothing but read: the limits for real kernels."""

from tvm import s_tir, te

from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines, prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout
from rowloom.schedules.tir.intrinsics import in_registers, separate_start
from rowloom.schedules.tir.lowering import Kernel, Stage

STEPS = 8


def multiply_kernel(
    target: Target, operands: OperandLayout, tokens: int, vectors: int, length: int
) -> Kernel:
    """`repeats` times over operands that stay in the first-level cache, each `length` runs of 8 words."""
    dot, lanes = Dot(operands.element, operands.largest, target.zips and operands.integer), target.lanes
    weights = te.placeholder((length, vectors, STEPS, lanes), dot.word, "weights")
    words = te.placeholder((length, tokens, STEPS), dot.word, "words")
    repeats = te.var("repeats")
    axes = _, run, step, item = [te.reduce_axis((0, n)) for n in (repeats, length, STEPS, dot.depth)]
    totals = te.compute(
        (tokens, vectors, lanes),
        lambda m, v, i: te.sum(dot.product(weights[run, v, step, i], words[run, m, step], item), axis=axes),
        "totals",
    )
    sch = s_tir.Schedule(te.create_prim_func([weights, words, totals, repeats]))
    block = sch.get_sblock("totals")
    in_registers(sch, sch.get_loops(sch.cache_write(block, 0, "local")))
    m, v, lane, repeat, run, step, item = sch.get_loops(block)
    sch.reorder(repeat, run, m, v, lane, step, item)
    in_registers(sch, sch.get_loops(separate_start(sch, block, repeat)))
    sch.tensorize(m, tile_intrinsic(target, dot, tokens, vectors, STEPS))
    return Kernel(
        "peak",
        "const void *weights, const void *words, void *totals, int32_t repeats",
        [Stage(sch.mod["main"])],
    )


def read_kernel(target: Target, streams: int, fetching: bool) -> Kernel:
    """Adds up `streams` rows of `lines` cache lines side by side, with or without prefetches."""
    lines = te.var("lines")
    data, line = te.placeholder((streams, lines, 16), "int32", "data"), te.reduce_axis((0, lines))
    totals = te.compute((streams, 16), lambda s, i: te.sum(data[s, line, i], axis=line), "totals")
    sch = s_tir.Schedule(te.create_prim_func([data, totals]))
    block = sch.get_sblock("totals")
    in_registers(sch, sch.get_loops(sch.cache_write(block, 0, "local")))
    stream, lane, line = sch.get_loops(block)
    sch.reorder(line, stream, lane)
    in_registers(sch, (stream, lane))
    separate_start(sch, block, line)
    function, turn = sch.mod["main"], sch.get(line).loop_var
    if fetching:
        addresses = [prefetch_lines(s * lines + turn, 1, step=CACHE_LINE)[0] for s in range(streams)]
        function = prefetching(target, function, turn, addresses, level=1)
    return Kernel(
        "read", "const void *data, void *totals, int32_t lines, int64_t prefetch_address", [Stage(function)]
    )
