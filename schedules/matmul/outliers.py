"""Keeping a token's few outliers out of its quantised activations, and multiplying them as floats.

An activation that dwarfs the others would set the scale of its whole block, and they would round to nothing.
So in products with a panel, whose blocks may be long, activations beyond a limit go to a list instead.
Everything here depends on one token only.
"""

from typing import Any

from tvm import te, tirx

from rowloom.schedules.matmul.product import ColumnSplit, panel_views, weight_tensors
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout
from rowloom.schedules.tir.lowering import Kernel, Parameters, Stage, View
from rowloom.schedules.tir.vector_loops import Reductions, scalar, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr, convert, llvm, view_as


def outlier_limit_kernel(target: Target) -> Kernel:
    """`ratio` times the token's typical magnitude.

    That is a geometric mean, over sets of four columns from the four quarters of the token, of each set's
    second largest magnitude. Outliers, even a quarter of the token side by side, hardly move it, nor do
    activations near zero. Sets in which it is zero do not count.
    """
    n, ratio = te.var("n"), te.var("ratio", "float32")
    x, vectors = vector("x", n), n // (4 * target.lanes)

    def logarithm(k: Expr, lane: Expr) -> Expr:
        """A float's bits, as an integer, are nearly linear in its logarithm."""
        a, b, c, d = (
            view_as("int32", x((quarter * vectors + k) * target.lanes + lane)) & 0x7FFFFFFF
            for quarter in range(4)
        )
        second = te.max(te.min(te.max(a, b), te.max(c, d)), te.max(te.min(a, b), te.min(c, d)))
        return convert("float32", second)

    logarithms, reductions = te.compute((vectors, target.lanes), logarithm, "logarithms"), Reductions()

    def total(term: Any) -> Expr:
        def add(a: Expr, b: Expr) -> Expr:
            return a + b

        lanes = reductions.along(term, vectors, target.lanes, add, tirx.const(0, "float32"))
        return reductions.fold(lanes, add)(0)

    count = total(lambda k, lane: te.min(logarithms[k, lane], 1.0))
    mean = total(lambda k, lane: logarithms[k, lane]) / te.max(count, 1.0)
    typical = view_as("float32", convert("uint32", mean))
    stage = reductions.stage(scalar("limit", typical * ratio), source="logarithms")
    return Kernel("outlier_limit", "const float *x, int32_t n, float ratio, float *limit", [stage])


def take_outliers_kernel(target: Target) -> Kernel:
    """Copies the columns [first, first + n) of `x` to `rest`, with zeros for the outliers that `list` takes.

    The list's entries are (column, value) and lie `stride` words apart. Entry 0 holds their count.
    """
    lanes = target.lanes

    def body(given: Parameters) -> list[Any]:
        declarations: list[Any] = []

        def memory(name: str, dtype: str) -> Any:
            buffer = tirx.decl_buffer((1 << 30,), dtype, name, data_alignment=1, layout=None)
            pointer = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), given[name])
            declarations.append(tirx.DeclBuffer(buffer, data=pointer))
            return buffer

        x, rest, entries = memory("x", "float32"), memory("rest", "float32"), memory("list", "int32")
        k, lane = tirx.Var("k", "int32"), tirx.Var("lane", "int32")

        def exceeds(value: Expr) -> Expr:
            return llvm(str(value.ty.dtype), "fabs", value) > given["limit"]

        column, count = given["first"] + k * lanes + lane, entries[0]
        take = tirx.SeqStmt(
            [
                tirx.BufferStore(entries, count + 1, [0]),
                tirx.BufferStore(entries, column, [count * given["stride"]]),
                tirx.BufferStore(entries, view_as("int32", x[column]), [count * given["stride"] + 1]),
                tirx.BufferStore(rest, tirx.const(0, "float32"), [k * lanes + lane]),
            ]
        )
        fits = tirx.all(exceeds(x[column]), count < given["capacity"])
        each_lane = tirx.For(lane, 0, lanes, tirx.ForKind.SERIAL, tirx.IfThenElse(fits, take, None))
        values = x[tirx.Ramp(given["first"] + k * lanes, 1, lanes)]
        copy = tirx.BufferStore(rest, values, [tirx.Ramp(k * lanes, 1, lanes)])
        check = tirx.IfThenElse(llvm("bool", "vector.reduce.or", exceeds(values)), each_lane, None)
        loop = tirx.For(k, 0, given["n"] // lanes, tirx.ForKind.SERIAL, tirx.SeqStmt([copy, check]))
        return [*declarations, loop]

    parameters = (
        "const float *x, int32_t first, int32_t n, float limit, float *rest, "
        "void *list, int32_t stride, int32_t capacity"
    )
    return Kernel("take_outliers", parameters, [body], aliased=True)


def add_column_kernel(target: Target, operands: OperandLayout) -> Kernel:
    """sums += `value` times one column of a panel, for `vectors` vectors of rows."""
    shape, lanes = ColumnSplit.of(operands), target.lanes
    column, vectors, zero, value = *map(te.var, ("column", "vectors", "zero")), te.var("value", "float32")
    codes, scales, *extras = weight_tensors(operands, shape, vectors, lanes)
    before = te.placeholder((vectors, lanes), "float32", "before")
    run, step = tirx.truncdiv(column, operands.run), column % operands.run // operands.depth
    block, chunk = tirx.truncdiv(run, shape.chunks), tirx.truncmod(run, shape.chunks)
    views = {**panel_views(operands, shape, lanes, "panel"), "before": View("sums")}
    if operands.zipped:  # seen as [..., vector, pair of steps, the two steps' words in turn]
        codes = te.placeholder((*codes.shape[:4], operands.steps // 2, 2 * lanes), "int32", "codes")
        views["codes"] = View("panel", 0, (*views["codes"].strides[:4], 2 * lanes, 1))

    def total(v: Expr, lane: Expr) -> Expr:
        at = (step // 2, 2 * lane + step % 2) if operands.zipped else (step, lane)
        byte = (codes[block, 0, chunk, v, *at] << 24 - 8 * (column % operands.depth)) >> 24
        code = byte if operands.largest is None else (byte & 255) - zero
        weight = scales[block, 0, v, lane] * convert("float32", code)
        if operands.biased:
            weight += extras[0][block, 0, v, lane]
        return before[v, lane] + weight * value

    sch = schedule_of(te.compute(before.shape, total, "sums"))
    sch.vectorize(sch.get_loops("sums")[-1])
    parameters = (
        "const void *panel, int32_t panel_stride, int32_t chunks, int32_t zero, "
        "int32_t column, float value, float *sums, int32_t vectors"
    )
    return Kernel("add_column", parameters, [Stage(sch.mod["main"], views)], aliased=True)
