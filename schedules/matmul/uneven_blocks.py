"""Finding the blocks of weights that one scale would not serve, and cutting them in two.

Requantising gives some runs of a row one scale, that of the widest. If a run dwarfs another, as a run with
an outlier column does, the narrow one would lose its weights. Such a block is uneven. Its narrow runs and its
wide runs are requantised apart, as two blocks that are each zero where the other is not.
"""

from typing import Any

from tvm import te, tirx

from rowloom.schedules.matmul.product import ColumnSplit, panel_views, weight_tensors
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout
from rowloom.schedules.tir.lowering import Kernel, Stage
from rowloom.schedules.tir.vector_loops import Reductions, scalar, schedule_of
from rowloom.schedules.tir.vectors import Expr, convert, view_as

# A run of an even block keeps at least 127 / 2 ** 3 levels each way. On SmolLM2, under one in a hundred
# register tiles has a block that is uneven by this measure.
MOST_OCTAVES = 3
OCTAVE = 1 << 23  # in the bits of a float
MAGNITUDE = 0x7FFFFFFF
LOW, HIGH = te.var("low"), te.var("high")  # the codes' range
PARAMETERS = "int32_t runs, int32_t low, int32_t high"


def _reach(scale: Expr, bias: Expr | None) -> Expr:
    """In proportion to the largest magnitude that a run can hold, as bits that compare like the floats."""
    if bias is None:
        return view_as("int32", scale) & MAGNITUDE
    ends = (scale * convert("float32", code) + bias for code in (LOW, HIGH))
    return te.max(*(view_as("int32", end) & MAGNITUDE for end in ends))


def find_uneven_kernel(target: Target, exact: OperandLayout) -> Kernel:
    """For each block and each row of a vector: 0 if it is even, else the reach to cut it at.

    `any` becomes the largest of these.
    """
    shape = ColumnSplit(te.var("blocks"), te.var("runs"), 1)
    _, scales, *biases = weight_tensors(exact, shape, 1, target.lanes)
    run = te.reduce_axis((0, shape.runs))
    extremes = te.comm_reducer(
        lambda a, b: (te.max(a[0], b[0]), te.min(a[1], b[1])),
        lambda *_: (tirx.const(0, "int32"), tirx.const(MAGNITUDE, "int32")),
    )

    def widest_and_narrowest(b: Expr, lane: Expr) -> Any:
        reach = _reach(scales[b, run, 0, lane], biases[0][b, run, 0, lane] if biases else None)
        # A run of zeros loses nothing, so it wraps round to the largest value.
        return extremes((reach, (reach - 1) & MAGNITUDE), axis=run)

    widest, narrowest = te.compute((shape.blocks, target.lanes), widest_and_narrowest, "extremes")

    def cut(b: Expr, lane: Expr) -> Expr:
        spread = widest[b, lane] - narrowest[b, lane] - 1
        return tirx.Select(spread > MOST_OCTAVES * OCTAVE, widest[b, lane] - (spread >> 1), 0)

    sch = schedule_of(te.compute(widest.shape, cut, "cuts"))
    block, lane = sch.get_loops("cuts")
    (reduction,) = sch.get_producers("cuts")
    sch.compute_at(reduction, block, preserve_unit_loops=True)
    sch.vectorize(lane)
    lane, reduced = sch.get_loops(reduction)[-2:]
    sch.reorder(reduced, lane)
    sch.vectorize(lane)
    sch.decompose_reduction(reduction, reduced)
    finding = Stage(sch.mod["main"], panel_views(exact, shape, target.lanes, "exact"))
    cuts, reductions = te.placeholder(widest.shape, "int32", "cuts"), Reductions()
    largest = reductions.along(cuts, shape.blocks, target.lanes, te.max, tirx.const(0, "int32"))
    summary = reductions.stage(scalar("any", reductions.fold(largest, te.max)(0)))
    parameters = f"const void *exact, int32_t blocks, {PARAMETERS}, int32_t *cuts, int32_t *any"
    return Kernel("find_uneven", parameters, [finding, summary])


def keep_runs_kernel(target: Target, exact: OperandLayout) -> Kernel:
    """Zeroes a block's runs in `kept`, a copy of it, but for the `wide` ones or the others.

    A row with no cut has no wide runs.
    """
    shape, wide = ColumnSplit(1, te.var("runs"), 1), te.var("wide")
    _, scales, *biases = weight_tensors(exact, shape, 1, target.lanes, "exact_")
    cuts = te.placeholder((target.lanes,), "int32", "cuts")

    def kept(tensor: Any) -> Any:
        def element(b: Expr, r: Expr, v: Expr, lane: Expr) -> Expr:
            reach = _reach(scales[b, r, v, lane], biases[0][b, r, v, lane] if biases else None)
            is_wide = tirx.Select(tirx.all(cuts[lane] != 0, reach > cuts[lane]), 1, 0)
            return tirx.Select(is_wide == wide, tensor[b, r, v, lane], tirx.const(0, "float32"))

        return te.compute(tensor.shape, element, tensor.name.removeprefix("exact_"))

    results = [kept(tensor) for tensor in (scales, *biases)]
    sch = schedule_of(*results)
    for result in results:
        sch.vectorize(sch.get_loops(result.name)[-1])
    views = {
        **panel_views(exact, shape, target.lanes, "exact", "exact_"),
        **panel_views(exact, shape, target.lanes, "kept"),
    }
    parameters = f"const void *exact, {PARAMETERS}, const int32_t *cuts, int32_t wide, void *kept"
    return Kernel("keep_runs", parameters, [Stage(sch.mod["main"], views)])
