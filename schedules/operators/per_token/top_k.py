"""The indices of the largest scores, best first. Of equal scores, the first wins."""

from tvm import te, tirx

from rowloom.schedules.operators.token_kernels import Loops, Table, per_token
from rowloom.schedules.tir.functions import named
from rowloom.schedules.tir.vectors import Expr, convert, view_as

LAST_INDEX = tirx.const((1 << 30) - 1, "int64")
HIGHEST, LOWEST = tirx.max_value("int64"), tirx.min_value("int64")


@per_token
def top_k(loops: Loops, scores: Table) -> None:
    def key(index: Expr) -> Expr:
        """Keys order as the scores do, and no two are equal. So even among NaNs the indices are distinct."""
        bits = view_as("int32", scores(index))
        ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
        return (convert("int64", ordered) << 32) + (LAST_INDEX - convert("int64", index))

    chosen = loops.result("int32")
    with loops.repeat(loops.n) as slot:
        taken = loops.once(tirx.if_then_else(slot == 0, HIGHEST, key(chosen(slot - 1))))

        def unless_taken(index: Expr) -> Expr:
            return named(key(index), lambda value: tirx.Select(value < taken, value, LOWEST))

        best = loops.reduce(unless_taken, scores.shape[0], te.max, LOWEST)
        loops.store_one(slot, convert("int32", LAST_INDEX - (best & LAST_INDEX)))
