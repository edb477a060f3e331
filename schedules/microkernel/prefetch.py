"""Prefetches, spread over the turns of a loop."""

from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import te, tirx

from rowloom.schedules.targets import Target
from rowloom.schedules.tir.vectors import Expr

CACHE_LINE = 64


def prefetch_lines(
    position: Expr, lines: int, start: str = "prefetch_address", step: int | None = None
) -> list[Expr]:
    """Addresses of consecutive cache lines, which move on by `step` bytes for each `position`.

    The kernel's parameter `start` is the first address, and `prefetch_stride` is the default step.
    """
    first = te.var(start, "int64") + position.astype("int64") * (step or te.var("prefetch_stride", "int64"))
    return [first + line * CACHE_LINE for line in range(lines)]


def prefetching(
    target: Target, function: Any, variable: Expr, addresses: Sequence[Expr], level: int = 2
) -> Any:
    """Each turn of the loop over `variable` fetches some addresses into a level of the cache."""
    if not addresses:
        return function
    fetches = [tirx.Evaluate(target.primitives.prefetch(address, level)) for address in addresses]

    def spread(loop: Any) -> Any:
        """Evenly over the loop's longest list of statements: in a burst, they read a fifth slower."""
        if not loop.loop_var.same_as(variable):
            return loop
        lists: list[Any] = []
        tvm_ffi.structural_walk(loop.body, (tirx.SeqStmt, lists.append))
        longest = max(lists, key=lambda statements: len(statements.seq), default=loop.body)
        own = list(longest.seq) if lists else [longest]
        mixed = own.copy()
        for index, fetch in reversed(list(enumerate(fetches))):
            mixed.insert(index * len(own) // len(fetches), fetch)
        body = tirx.SeqStmt(mixed)
        if lists:
            body = tvm_ffi.structural_map(
                loop.body, (tirx.SeqStmt, lambda s: body if s.same_as(longest) else s)
            )
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, spread)))
