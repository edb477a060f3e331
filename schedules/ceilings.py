"""Kernels that do nothing but multiply, or nothing but read: the limits for real kernels."""

from tvm import s_tir, te

from rowloom.schedules.dots import Dot, tile_intrinsic
from rowloom.schedules.intrinsics import CACHE_LINE, in_registers, prefetching, separate_start
from rowloom.schedules.lowering import Kernel, Stage
from rowloom.schedules.recipes import Recipe
from rowloom.schedules.targets import Target

STEPS = 8


def multiply_kernel(target: Target, recipe: Recipe, tokens: int, vectors: int, length: int) -> Kernel:
    """`repeats` times over operands that stay in the first-level cache, each `length` runs of 8 words."""
    dot, lanes = Dot(recipe.element, recipe.largest), target.lanes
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


def read_kernel(target: Target, streams: int, lines: int) -> Kernel:
    """Adds up `tiles` tiles, each `streams` rows of `lines` cache lines, while it fetches the next."""
    tiles = te.var("tiles")
    data = te.placeholder((tiles, streams, lines, 16), "int32", "data")
    axes = tile, line = [te.reduce_axis((0, extent)) for extent in (tiles, lines)]
    totals = te.compute((streams, 16), lambda s, i: te.sum(data[tile, s, line, i], axis=axes), "totals")
    sch = s_tir.Schedule(te.create_prim_func([data, totals]))
    block = sch.get_sblock("totals")
    in_registers(sch, sch.get_loops(sch.cache_write(block, 0, "local")))
    stream, lane, tile, line = sch.get_loops(block)
    sch.reorder(tile, line, stream, lane)
    in_registers(sch, (stream, lane))
    separate_start(sch, block, tile)
    tile, line = (sch.get(loop).loop_var for loop in (tile, line))
    function = prefetching(
        target, sch.mod["main"], line, (tile + 1) * lines + line, streams, step=streams * CACHE_LINE
    )
    return Kernel("read", "const void *data, void *totals, int32_t tiles, int64_t ahead", [Stage(function)])
