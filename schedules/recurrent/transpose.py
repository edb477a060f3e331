"""Transposing a float32 matrix, a square of vectors at a time."""

from typing import Any

from tvm import ir, s_tir, te, tirx

from rowloom.schedules.targets import Target
from rowloom.schedules.tir.intrinsics import Operand
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vector_loops import schedule_of
from rowloom.schedules.tir.vectors import Expr, Statements, zipped


def _square_intrinsic(lanes: int) -> str:
    """An intrinsic for `y[i, j] = x[j, i]` over `lanes` rows and columns."""
    name = f"transpose_{lanes}"
    if s_tir.TensorIntrin.get(name, allow_missing=True):
        return name
    shape = (lanes, lanes)

    def function(x: Any, y: Any, body: Any) -> Any:
        read, written = (tirx.BufferRegion(each, [ir.Range(0, lanes)] * 2) for each in (x, y))
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [read], [written], "root", body))
        return tirx.PrimFunc([x, y], root).with_attr("s_tir", True)

    source = te.placeholder(shape, "float32", "x")
    loops = te.create_prim_func([source, te.compute(shape, lambda i, j: source(j, i), "y")])
    meaning = function(loops.params[0], loops.params[1], loops.body.block.body)

    x, y = (Operand(shape, "float32").declare(each) for each in "xy")
    code, row = Statements(), tirx.Ramp(0, 1, lanes)
    vectors = [code.let(x[i, row]) for i in range(lanes)]
    # Zipping the two halves of the square moves one bit of the row's number into the column's.
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[: lanes // 2], vectors[lanes // 2 :], strict=True)
        vectors = [code.let(half) for first, second in pairs for half in zipped(first, second)]
    stores = [tirx.BufferStore(y, vector, [i, row]) for i, vector in enumerate(vectors)]
    s_tir.TensorIntrin.register(name, meaning, function(x, y, code.take(*stores)))
    return name


def transpose_kernel(target: Target) -> Kernel:
    """`y[column, row] = x[row, column]`. Strides count floats."""
    lanes = target.lanes
    rows, columns, x_stride, y_stride = (
        te.var(name, "int32") for name in ("rows", "columns", "x_stride", "y_stride")
    )

    def squares() -> Stage:
        x = te.placeholder((rows // lanes, columns // lanes, lanes, lanes), "float32", "x")
        sch = schedule_of(te.compute(x.shape, lambda down, across, i, j: x(down, across, j, i), "y"))
        sch.tensorize(sch.get_loops("y")[2], _square_intrinsic(lanes))
        views = {
            "x": View("x", 0, (lanes * x_stride, lanes, x_stride, 1)),
            "y": View("y", 0, (lanes, lanes * y_stride, y_stride, 1)),
        }
        return Stage(sch.mod["main"], views)

    def edge(first_row: Expr, first_column: Expr, row_count: Expr, column_count: Expr) -> Stage:
        x = te.placeholder((row_count, column_count), "float32", "x")
        sch = schedule_of(te.compute((column_count, row_count), lambda i, j: x(j, i), "y"))
        views = {
            "x": View("x", first_row * x_stride + first_column, (x_stride, 1)),
            "y": View("y", first_column * y_stride + first_row, (y_stride, 1)),
        }
        return Stage(sch.mod["main"], views)

    whole_rows, whole_columns = rows // lanes * lanes, columns // lanes * lanes
    stages = [
        squares(),
        edge(0, whole_columns, whole_rows, columns % lanes),
        edge(whole_rows, 0, rows % lanes, columns),
    ]
    parameters = "const float *x, int32_t x_stride, float *y, int32_t y_stride, int32_t rows, int32_t columns"
    return Kernel("transpose", parameters, stages)
