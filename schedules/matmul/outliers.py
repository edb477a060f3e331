"""Keeping a token's few outliers out of its quantised activations, and multiplying them as floats.

An activation that dwarfs the others would set the scale of its whole block, and they would round to nothing.
So in products with a panel, whose blocks may be long, activations beyond a limit go to a list instead.
Everything here depends on one token only.
"""

from typing import Any, NamedTuple

from tvm import te, tirx

from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout
from rowloom.schedules.tir.lowering import Kernel, Parameters
from rowloom.schedules.tir.vector_loops import Reductions, scalar, vector
from rowloom.schedules.tir.vectors import Expr, Statements, convert, llvm, shift_right, view_as

ENTRY_WORDS = 2  # of a list: a column and its value. The first entry's column is the count of the others.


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


def _memory(given: Parameters, **types: str) -> tuple[list[Any], list[Any]]:
    """The arrays behind some pointers, after the statements that declare them.

    Lists have lengths and columns that only their data tell, which no tensor expression can state.
    """
    arrays = [
        tirx.decl_buffer((1 << 30,), dtype, name, data_alignment=1, layout=None)
        for name, dtype in types.items()
    ]
    declarations = [
        tirx.DeclBuffer(array, data=tirx.reinterpret(tirx.buffer_data_pointer_type(array), given[array.name]))
        for array in arrays
    ]
    return declarations, arrays


def _loop(variable: Expr, count: Expr, body: Any) -> Any:
    return tirx.For(variable, 0, count, tirx.ForKind.SERIAL, body)


def take_outliers_kernel(target: Target) -> Kernel:
    """Copies the columns [first, first + n) of `x` to `rest`, with zeros for the outliers that `list` takes.

    The list is one of `tokens` that are interleaved entry by entry.
    """
    lanes = target.lanes

    def body(given: Parameters) -> list[Any]:
        declarations, (x, rest, entries) = _memory(given, x="float32", rest="float32", list="int32")
        k, lane = tirx.Var("k", "int32"), tirx.Var("lane", "int32")

        def exceeds(value: Expr) -> Expr:
            return llvm(str(value.ty.dtype), "fabs", value) > given["limit"]

        stride = ENTRY_WORDS * given["tokens"]
        column, count = given["first"] + k * lanes + lane, entries[0]
        take = tirx.SeqStmt(
            [
                tirx.BufferStore(entries, count + 1, [0]),
                tirx.BufferStore(entries, column, [count * stride]),
                tirx.BufferStore(entries, view_as("int32", x[column]), [count * stride + 1]),
                tirx.BufferStore(rest, tirx.const(0, "float32"), [k * lanes + lane]),
            ]
        )
        fits = tirx.all(exceeds(x[column]), count < given["capacity"])
        each_lane = _loop(lane, lanes, tirx.IfThenElse(fits, take, None))
        values = x[tirx.Ramp(given["first"] + k * lanes, 1, lanes)]
        copy = tirx.BufferStore(rest, values, [tirx.Ramp(k * lanes, 1, lanes)])
        check = tirx.IfThenElse(llvm("bool", "vector.reduce.or", exceeds(values)), each_lane, None)
        loop = _loop(k, given["n"] // lanes, tirx.SeqStmt([copy, check]))
        return [*declarations, loop]

    parameters = (
        "const float *x, int32_t first, int32_t n, float limit, float *rest, "
        "void *list, int32_t tokens, int32_t capacity"
    )
    return Kernel("take_outliers", parameters, [body], aliased=True)


class _Place(NamedTuple):
    """Of a column in a panel: the words where its codes and scales start, and its byte of each word."""

    codes: Expr
    scales: Expr
    byte: Expr


def _column_weights(
    target: Target, operands: OperandLayout, panel: Any, given: Parameters, at: _Place
) -> Expr:
    """One column's weights in a vector of rows."""
    lanes = target.lanes

    def floats(extra: int) -> Expr:
        return view_as("float32", panel[tirx.Ramp(at.scales + extra * lanes, 1, lanes)])

    words = panel[tirx.Ramp(at.codes, 1 + operands.zipped, lanes)]
    top = words << 24 - 8 * at.byte
    codes = top >> 24 if operands.largest is None else shift_right(top, 24) - given["zero"]
    weights = convert("float32", codes) * floats(0)
    return weights + floats(1) if operands.biased else weights


def add_outliers_kernel(target: Target, operands: OperandLayout, vectors: int) -> Kernel:
    """Adds each outlier of a tile's tokens, times its column of a panel, to that token's sums.

    The panel has `columns` columns from `first` on, of `strips` register tiles of `vectors` vectors each.
    """
    lanes = target.lanes

    def body(given: Parameters) -> list[Any]:
        declarations, (panel, sums, lists) = _memory(given, panel="int32", sums="float32", lists="int32")
        token, index, strip = (tirx.Var(name, "int32") for name in ("token", "index", "strip"))
        setup, found, code = Statements(), Statements(), Statements()
        chunks = given["chunks"] if operands.long else 1
        # Dividing each column would take as long as the rest of its work.
        inverse = setup.let(tirx.truncdiv(1 << 20, given["chunks"]) + 1)

        entry = ENTRY_WORDS * ((index + 1) * given["tokens"] + token)
        column = found.let(lists[entry] - given["first"])
        run, step = column // operands.run, column % operands.run // operands.depth
        block = code.let(run * inverse >> 20) if operands.long else run
        block_start = code.let(block * operands.weight_words(chunks) * lanes)
        step_start = step // 2 * 2 * lanes + step % 2 if operands.zipped else step * lanes
        codes = code.let(block_start + (run - block * chunks) * operands.steps * lanes + step_start)
        scales = code.let(block_start + chunks * operands.steps * lanes)
        value = code.let(view_as("float32", lists[entry + 1]))

        def add(v: Expr) -> Any:
            start = v * given["panel_stride"]
            at = _Place(start + codes, start + scales, column % operands.depth)
            place = [tirx.Ramp(token * given["sums_stride"] + v * lanes, 1, lanes)]
            weights = _column_weights(target, operands, panel, given, at)
            return tirx.BufferStore(sums, tirx.BufferLoad(sums, place) + weights * value, place)

        tile = Statements().take(*(add(strip * vectors + v) for v in range(vectors)))
        inside = tirx.all(column >= 0, column < given["columns"])
        outlier = found.take(tirx.IfThenElse(inside, code.take(_loop(strip, given["strips"], tile)), None))
        each = _loop(token, given["tokens"], _loop(index, lists[ENTRY_WORDS * token], outlier))
        return [*declarations, setup.take(each)]

    parameters = (
        "const void *panel, int32_t panel_stride, int32_t strips, int32_t first, int32_t columns, "
        "int32_t chunks, int32_t zero, const void *lists, int32_t tokens, float *sums, int32_t sums_stride"
    )
    return Kernel("add_outliers", parameters, [body])
