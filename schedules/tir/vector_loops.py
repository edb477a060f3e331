"""Schedules for one pass over vectors whose length is known only at run time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi
from tvm import s_tir, te, tirx

from rowloom.schedules.tir.lowering import Stage, View
from rowloom.schedules.tir.vectors import Expr

Combine = Callable[[Expr, Expr], Expr]


def vector(name: str, length: Expr, dtype: str = "float32") -> Any:
    """The input behind the pointer `name`."""
    return te.placeholder((length,), dtype, name)


def _inputs(tensors: Sequence[Any]) -> list[Any]:
    found: dict[Any, None] = {}
    for tensor in tensors:
        is_input = isinstance(tensor.op, te.PlaceholderOp)
        found.update(dict.fromkeys([tensor] if is_input else _inputs(tensor.op.input_tensors)))
    return list(found)


def schedule_of(*outputs: Any) -> Any:
    """A schedule whose function also takes the inputs and the scalar variables that `outputs` depend on."""
    tensors = [*_inputs(outputs), *outputs]
    function = te.create_prim_func(tensors)
    bound = list(function.params)
    tvm_ffi.structural_walk(function.body, (tirx.IterVar, lambda axis: bound.append(axis.var)))
    used = tirx.analysis.undefined_vars(function.body, bound)
    sizes = [
        size for tensor in tensors for axis in tensor.shape for size in tirx.analysis.undefined_vars(axis)
    ]
    scalars = {variable.name: variable for variable in [*used, *sizes]}
    return s_tir.Schedule(te.create_prim_func([*scalars.values(), *tensors]))


def runs(n: Expr, widths: Sequence[int]) -> list[tuple[Expr, Expr, int]]:
    """(start, count, width) of the runs that cover n elements, each as far as its width allows."""
    starts = [0, *(n // width * width for width in widths[:-1])]
    left = [n, *(n % width for width in widths[:-1])]
    return [(start, rest // width, width) for start, rest, width in zip(starts, left, widths, strict=True)]


def reduction_widths(lanes: int) -> tuple[int, ...]:
    """Four vectors at a time hide the latency of an addition."""
    return (4 * lanes, lanes, 1)


def elementwise(
    element: Callable[[Expr], Expr],
    n: Expr,
    widths: Sequence[int],
    to: str = "y",
    offset: Expr = 0,
) -> list[Stage]:
    """`to[offset + i] = element(i)`, in vectors of each width in turn. The last width divides n."""

    def stage(start: Expr, count: Expr, width: int) -> Stage:
        result = te.compute((count, width), lambda k, lane: element(start + k * width + lane), "result")
        sch = schedule_of(result)
        sch.vectorize(sch.get_loops("result")[-1])
        return Stage(sch.mod["main"], {"result": View(to, offset + start)})

    return [stage(*run) for run in runs(n, widths)]


@dataclass
class Reductions:
    """Reductions of vectors to scalars. Each lane keeps a partial result until the end."""

    loops: list[str] = field(default_factory=list)
    folds: list[str] = field(default_factory=list)

    def total(self, term: Callable[[Expr], Expr], n: Expr, widths: Sequence[int]) -> Expr:
        return self.reduce(term, n, widths, lambda a, b: a + b, tirx.const(0, "float32"))

    def reduce(
        self, term: Callable[[Expr], Expr], n: Expr, widths: Sequence[int], combine: Combine, first: Expr
    ) -> Expr:
        """`term(i)` combined over all i. Every lane starts from `first`."""

        def run(start: Expr, count: Expr, width: int) -> Any:
            return self.along(lambda k, lane: term(start + k * width + lane), count, width, combine, first)

        partial, *narrower = (run(*each) for each in runs(n, widths))
        for rest in narrower:
            partial = self._combined(self.fold(partial, combine, int(rest.shape[0])), rest, 0, combine)
        return self.fold(partial, combine)(0)

    def along(self, term: Callable[..., Expr], count: Expr, width: int, combine: Combine, first: Expr) -> Any:
        """For each lane, `term(k, lane)` combined over k."""
        k = te.reduce_axis((0, count), "k")
        reducer = te.comm_reducer(lambda a, b: combine(a, b), lambda _: first)  # TVM counts the parameters
        self.loops.append(f"partial{len(self.loops)}")
        return te.compute((width,), lambda lane: reducer(term(k, lane), axis=k), self.loops[-1])

    def fold(self, partial: Any, combine: Combine, width: int = 1) -> Any:
        while (half := int(partial.shape[0]) // 2) >= width:
            partial = self._combined(partial, partial, half, combine)
        return partial

    def _combined(self, left: Any, right: Any, skipped: int, combine: Combine) -> Any:
        self.folds.append(f"fold{len(self.folds)}")
        shape = (int(right.shape[0]) - skipped,)
        return te.compute(shape, lambda i: combine(left(i), right(i + skipped)), self.folds[-1])

    def stage(
        self, *outputs: Any, views: Mapping[str, View] | None = None, source: str | None = None
    ) -> Stage:
        """Schedule `outputs`. All readers of `source`, a tensor [k, lane], share one loop with it."""
        sch = schedule_of(*outputs)
        if source:
            k, lane = sch.get_loops(source)
            sch.vectorize(lane)
            for reader in sch.get_consumers(source):
                sch.reverse_compute_at(reader, k)
                sch.vectorize(sch.get_loops(reader)[-1])
        for name in self.loops:
            if not source:
                lane, k = sch.get_loops(name)
                sch.reorder(k, lane)
                sch.vectorize(lane)
            start = sch.decompose_reduction(name, k)
            for loop in sch.get_loops(start):
                sch.vectorize(loop)
        for name in self.folds:
            sch.vectorize(sch.get_loops(name)[0])
        return Stage(sch.mod["main"], views or {})


def scalar(name: str, value: Expr) -> Any:
    """The output behind the pointer `name`."""
    return te.compute((1,), lambda _: value, name)
