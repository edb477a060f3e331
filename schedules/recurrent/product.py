"""Small float32 matrix products, in register tiles."""

from collections.abc import Callable
from functools import reduce
from operator import add

from tvm import te

from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import prefetch_lines, prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Stage, View
from rowloom.schedules.tir.vector_loops import schedule_of
from rowloom.schedules.tir.vectors import Expr

_DOT = Dot("f32")
_LEAST_SUMS = 8  # two multipliers with a latency of four need so many independent sums

Epilogue = Callable[[Expr, Expr, Expr], Expr]  # from a dot product, its row and its column


def product(
    target: Target,
    shape: tuple[Expr, Expr, int],
    left: View,
    right: str,
    result: View,
    epilogue: Epilogue = lambda dot, row, column: dot,
    even_steps: bool = True,
    prefetches: bool = False,
) -> Stage:
    """`result[row, column] = epilogue(left[row] . right[:, column], row, column)`.

    `shape` is (rows, steps, columns). `right` and `result` are dense. A count of rows that is known only
    at run time is a multiple of 16. With `prefetches`, each step fetches a cache line.
    """
    rows, steps, columns = shape
    lanes = target.lanes
    vectors = min(columns // lanes, target.registers // 8)
    tile_rows = min(8, target.registers // 2 // vectors, rows if isinstance(rows, int) else 8)
    # A tile with few sums keeps those of odd and even steps apart.
    ways = 2 if even_steps and tile_rows * vectors < _LEAST_SUMS else 1
    blocks, parts = rows // tile_rows, columns // (vectors * lanes)

    a = te.placeholder((rows, steps), "float32", "left")
    b = te.placeholder((parts, vectors, steps, lanes), "float32", "right")
    step, unit, j = (te.reduce_axis((0, n)) for n in (steps // ways, 1, _DOT.depth))

    def dot(block: Expr, part: Expr, way: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
        at = step * ways + way + unit  # the intrinsic has a loop over steps, of which it takes one
        term = _DOT.product(b[part, v, at, lane], a[block * tile_rows + row, at], j)
        return te.sum(term, axis=[step, unit, j])

    def element(block: Expr, part: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
        total = reduce(add, [dots(block, part, way, row, v, lane) for way in range(ways)])
        return epilogue(total, block * tile_rows + row, (part * vectors + v) * lanes + lane)

    dots = te.compute((blocks, parts, ways, tile_rows, vectors, lanes), dot, "dots")
    sch = schedule_of(te.compute((blocks, parts, tile_rows, vectors, lanes), element, "result"))
    sch.compute_at("dots", sch.get_loops("result")[1], preserve_unit_loops=True)
    *_, way, row, v, lane, step, _, _ = sch.get_loops("dots")
    sch.set_scope("dots", 0, "local")
    sch.reorder(step, way, row, v, lane)
    in_registers(sch, sch.get_loops("result")[-3:])
    in_registers(sch, sch.get_loops(sch.decompose_reduction("dots", step))[-4:])
    sch.unroll(way)
    sch.tensorize(row, tile_intrinsic(target, _DOT, tile_rows, vectors, 1))

    result_strides = (tile_rows * columns, vectors * lanes, columns, lanes, 1)
    placed = {
        "left": left,
        "right": View(right, 0, (vectors * lanes, lanes, columns, 1)),
        "result": View(result.pointer, result.offset, result_strides),
    }
    function, turn = sch.mod["main"], sch.get(step).loop_var
    if prefetches:
        lines = [prefetch_lines(turn * ways + each, 1)[0] for each in range(ways)]
        function = prefetching(target, function, turn, lines)
    return Stage(function, placed)
