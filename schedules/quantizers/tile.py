"""Tensor expressions over a tile of rows, and their schedule.

An element is a vector with a lane for each row, so no sum runs across a vector.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te, tirx

from rowloom.schedules.quantizers import TILE_ROWS
from rowloom.schedules.quantizers.structure import WHOLE_ROW
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.vectors import Expr, constant, view_as

Formula = Callable[..., Expr]  # of a column, and then of the indices along any further axes

CANDIDATE_BITS = 8  # of an error's mantissa, which give way to the number of its candidate


def floats(value: float) -> Expr:
    return tirx.Broadcast(tirx.const(value, "float32"), TILE_ROWS)


def integers(value: int) -> Expr:
    return constant(value, "int32", TILE_ROWS)


@dataclass(frozen=True)
class Values:
    """A tensor with one entry for every `span` columns. It is read by the number of any of those columns."""

    tensor: Any
    span: int

    def index(self, column: Expr) -> Expr:
        return 0 if self.span == WHOLE_ROW else column // self.span

    def __call__(self, column: Expr, *further: Expr) -> Expr:
        return self.tensor(self.index(column), *further)


class Tile:
    """Makes and schedules the tensors over `columns` columns, whose number may be known only at run time."""

    def __init__(self, target: Target, columns: Expr) -> None:
        self.target, self.columns = target, columns
        self._made: list[Values] = []

    def compute(self, name: str, span: int, formula: Formula, *further: int) -> Values:
        shape = (1 if span == WHOLE_ROW else self.columns // span, *further)
        tensor = te.compute(shape, lambda *at: formula(at[0] * span, *at[1:]), f"{name}_{len(self._made)}")
        self._made.append(Values(tensor, span))
        return self._made[-1]

    def constants(self, name: str, values: Sequence[float]) -> Callable[[Expr], Expr]:
        """A list that the number of a candidate indexes."""

        def entry(_: Expr, index: Expr) -> Expr:
            picked = floats(values[0])
            for position, value in enumerate(values[1:], 1):
                picked = tirx.if_then_else(index == position, floats(value), picked)
            return picked

        listed = self.compute(name, WHOLE_ROW, entry, len(values))
        return lambda index: listed(0, index)

    def total(self, name: str, span: int, grain: int, term: Formula, *further: int) -> Values:
        """The sum of `term` at every `grain`th column of each span."""
        return self.reduce(name, span, grain, operator.add, floats(0), term, *further)

    def reduce(
        self, name: str, span: int, grain: int, combine: Formula, first: Expr, term: Formula, *further: int
    ) -> Values:
        steps = 1 if span == grain else (span or self.columns) // grain

        def element(column: Expr, *at: Expr) -> Expr:
            return _folded(steps, combine, first, lambda k: term(column + k * grain, *at))

        return self.compute(name, span, element, *further)

    def best(self, span: int, count: int, error: Formula) -> Callable[[str, Formula], Values]:
        """Finds each lane's candidate of least `error(column, candidate)`. The result picks its values."""
        assert count <= 1 << CANDIDATE_BITS
        numbers = (1 << CANDIDATE_BITS) - 1

        def key(column: Expr, candidate: Expr) -> Expr:
            return view_as("int32", tirx.max(error(column, candidate), 0.0)) & ~numbers | candidate

        least = self.compute(
            "least", span, lambda at: _folded(count, tirx.min, integers(2**31 - 1), lambda c: key(at, c))
        )

        def pick(name: str, value: Formula) -> Values:
            def element(column: Expr) -> Expr:
                zero = floats(0) if "float" in str(value(column, constant(0)).ty.dtype) else integers(0)

                def if_best(candidate: Expr) -> Expr:
                    return tirx.Select((least(column) & numbers) == candidate, value(column, candidate), zero)

                return _folded(count, operator.add, zero, if_best)

            return self.compute(name, span, element)

        return pick

    def scheduled(self, inputs: Sequence[Any], outputs: Sequence[Values]) -> tuple[Any, list[Values]]:
        """The function, and what it needs memory for: the outputs, and all that grows with a row's length."""
        wanted = {values.tensor.name for values in outputs}
        needed = set(wanted)
        for values in reversed(self._made):
            if values.tensor.name in needed:
                needed.update(tensor.name for tensor in values.tensor.op.input_tensors)
        made = [values for values in self._made if values.tensor.name in needed]
        wanted.update(each.tensor.name for each in made if not isinstance(each.tensor.shape[0], tirx.IntImm))
        placed = [values for values in made if values.tensor.name in wanted]

        sch = s_tir.Schedule(te.create_prim_func([*inputs, *(values.tensor for values in placed)]))
        for tensor in (values.tensor for values in made):
            if tensor.name not in wanted:
                sch.set_scope(tensor.name, 0, "local")
            if tensor.op.reduce_axis:
                self._sum_in_registers(sch, tensor)
        return sch.mod["main"], placed

    def _sum_in_registers(self, sch: Any, tensor: Any) -> None:
        """Several candidates share each load, and hide the latency of one another's sums."""
        outer, *further, steps = sch.get_loops(tensor.name)
        if further:
            count, *sums = map(int, tensor.shape[1:])
            # Beside its sums, a candidate keeps about three values of its own in registers.
            room = self.target.registers * self.target.lanes // TILE_ROWS * 3 // 4 // (math.prod(sums) + 3)
            at_once = max(size for size in range(1, max(room, 1) + 1) if count % size == 0)
            outer, further[0] = sch.split(further[0], [None, at_once])
            sch.reorder(steps, *further)
            for loop in further:
                sch.unroll(loop)
        copy = sch.cache_write(tensor.name, 0, "local")
        sch.reverse_compute_at(copy, outer)
        sch.decompose_reduction(tensor.name, steps)


def _folded(steps: Expr, combine: Formula, first: Expr, term: Formula) -> Expr:
    k = te.reduce_axis((0, steps), "k")
    return te.comm_reducer(lambda a, b: combine(a, b), lambda _: first)(term(k), axis=k)
