"""Schedules for one pass over several rows, whose count and length are known only at run time."""

from collections.abc import Callable, Mapping
from typing import Any

from tvm import te

from rowloom.schedules.tir.lowering import Stage, View
from rowloom.schedules.tir.vector_loops import Combine, runs, schedule_of
from rowloom.schedules.tir.vectors import Expr

Element = Callable[[Expr, Expr], Expr]  # of a row and a column


def map_rows(
    element: Element,
    rows: Expr,
    n: Expr,
    lanes: int,
    to: str,
    stride: Expr | None = None,
    views: Mapping[str, View] | None = None,
    ragged: bool = False,
) -> list[Stage]:
    """`to[row * stride + i] = element(row, i)`. Unless it is `ragged`, n is whole vectors."""

    def stage(start: Expr, count: Expr, width: int) -> Stage:
        result = te.compute((rows, count, width), lambda r, k, i: element(r, start + k * width + i), "result")
        sch = schedule_of(result)
        sch.vectorize(sch.get_loops("result")[-1])
        place = View(to, start, (n if stride is None else stride, width, 1))
        return Stage(sch.mod["main"], {**(views or {}), "result": place})

    # Rows are short, so with one vector at a time the loop would cost as much as its work.
    widths = (4 * lanes, lanes, 1) if ragged else (4 * lanes, lanes)
    return [stage(*run) for run in runs(n, widths)]


def reduce_rows(
    term: Element, rows: Expr, n: Expr, lanes: int, combine: Combine, first: Expr, to: str
) -> Stage:
    """`to[row]` is `term(row, i)` combined over all i, where n is whole vectors."""
    k = te.reduce_axis((0, n // lanes), "k")
    reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda _: first)  # TVM counts the parameters
    partial = te.compute((rows, lanes), lambda r, lane: reducer(term(r, k * lanes + lane), axis=k), "partial")

    def halved(wide: Any) -> Any:
        half = int(wide.shape[1]) // 2
        return te.compute((rows, half), lambda r, i: combine(wide(r, i), wide(r, i + half)), f"fold{half}")

    folds = [halved(partial)]
    while int(folds[-1].shape[1]) > 1:
        folds.append(halved(folds[-1]))

    sch = schedule_of(te.compute((rows,), lambda r: folds[-1](r, 0), "result"))
    (row,) = sch.get_loops("result")
    for fold in reversed(folds):
        sch.compute_at(fold.name, row, preserve_unit_loops=True)
        sch.vectorize(sch.get_loops(fold.name)[-1])
    sch.compute_at("partial", row)
    _, lane, step = sch.get_loops("partial")
    sch.reorder(step, lane)
    sch.vectorize(lane)
    sch.vectorize(sch.get_loops(sch.decompose_reduction("partial", step))[-1])
    return Stage(sch.mod["main"], {"result": View(to)})
