"""Tensor intrinsics: a loop nest's scalar meaning, paired with vector code that computes it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from rowloom.schedules.tir.vectors import Expr, llvm


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: str
    scope: str = "global"

    def declare(self, name: str) -> Any:
        """A buffer that matches a region with any outer strides."""
        strides = [*(tirx.Var("stride", "int32") for _ in self.shape[1:]), 1][: len(self.shape)]
        return tirx.decl_buffer(
            self.shape, self.dtype, name, strides=strides, scope=self.scope, data_alignment=1, offset_factor=1
        )


def _loads(statement: Any) -> list[Any]:
    """One load from each buffer that a statement reads."""
    loads: list[Any] = []
    tvm_ffi.structural_walk(statement, (ir.TensorLoad, loads.append))
    return list({load.source: load for load in loads}.values())


def register_reduction(
    name: str,
    result: Operand,
    inputs: Sequence[Operand],
    reduced: Sequence[int],
    update: Callable[..., Expr],
    lower: Callable[..., Any],
) -> str:
    """Register an intrinsic for loops over `result`'s axes, then over axes of the extents `reduced`.

    `update(total, *inputs, *indices)` is the scalar meaning: the next value of an element of the result.
    `lower(result, *inputs)` returns the statement that replaces the loops.
    """
    if s_tir.TensorIntrin.get(name, allow_missing=True):
        return name

    def meaning(total: Any, *buffers: Any) -> Any:
        extents, spatial = [*result.shape, *reduced], len(result.shape)
        kinds = [tirx.IterVar.DataPar] * spatial + [tirx.IterVar.CommReduce] * len(reduced)
        axes = [tirx.IterVar((0, n), tirx.Var("v", "int32"), k) for n, k in zip(extents, kinds, strict=True)]
        loops = [tirx.Var("i", "int32") for _ in axes]
        # A schedule drops the block variable of a loop that runs once, so the meaning must too.
        at = [axis.var if n > 1 else 0 for axis, n in zip(axes, extents, strict=True)]
        axes, bound = ([x for x, n in zip(xs, extents, strict=True) if n > 1] for xs in (axes, loops))
        store = tirx.BufferStore(total, update(total[tuple(at[:spatial])], *buffers, *at), at[:spatial])
        reads = [
            tirx.BufferRegion(x.source, [ir.Range.from_min_extent(i, 1) for i in x.indices])
            for x in _loads(store)
        ]
        nest = s_tir.SBlockRealize(bound, True, s_tir.SBlock(axes, reads, reads[:1], "update", store))
        for loop, extent in reversed(list(zip(loops, extents, strict=True))):
            nest = tirx.For(loop, 0, extent, tirx.ForKind.SERIAL, nest)
        return nest

    def function(body: Callable[..., Any]) -> Any:
        buffers = [operand.declare(f"operand{i}") for i, operand in enumerate((result, *inputs))]
        regions = [tirx.BufferRegion(b, [ir.Range(0, n) for n in b.shape]) for b in buffers]
        root = s_tir.SBlock([], regions, regions[:1], "root", body(*buffers))
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)

    s_tir.TensorIntrin.register(name, function(meaning), function(lower))
    return name


def across_lanes(operation: Literal["add", "smax"], lanes: int) -> str:
    """An intrinsic that folds the int32 lanes of a local vector into a local scalar."""
    combine = tirx.max if operation == "smax" else operator.add

    def lower(total: Any, vector: Any) -> Any:
        folded = llvm("int32", f"vector.reduce.{operation}", vector[tirx.Ramp(0, 1, lanes)])
        return tirx.BufferStore(total, combine(total[()], folded), [])

    return register_reduction(
        f"{operation}_across_{lanes}",
        Operand((), "int32", "local"),
        [Operand((lanes,), "int32", "local")],
        [lanes],
        lambda total, vector, lane: combine(total, vector[lane]),
        lower,
    )


def sum_from(start: Expr, term: Expr, axes: Sequence[Any]) -> Expr:
    """A sum that begins at `start`. `te.create_prim_func` drops the `init` of `te.sum`, but not this."""
    return te.comm_reducer(lambda a, b: a + b, lambda _: start)(term, axis=list(axes))


def separate_start(sch: Any, block: Any, loop: Any) -> Any:
    """Move a reduction's first values ahead of `loop`, and return the block that sets them."""
    start = sch.decompose_reduction(block, loop)
    # What only `sum_from`'s start read stays listed in the update, where no intrinsic would match it.
    update = sch.get(block)
    read = {load.source for load in _loads(update.body)}
    if stale := [index for index, region in enumerate(update.reads) if region.source not in read]:
        sch.unsafe_hide_buffer_access(block, "read", stale)
    return start


def in_registers(sch: Any, loops: Sequence[Any]) -> None:
    """Unroll the loops of a register tile, whose last runs over the lanes."""
    for loop in loops[:-1]:
        sch.unroll(loop)
    sch.vectorize(loops[-1])
