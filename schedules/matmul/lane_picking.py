"""Rewrites of a product's epilogue for targets whose instructions pick a lane of an operand, as Arm's do."""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from rowloom.schedules.targets import Target
from rowloom.schedules.tir.rewriting import rewritten
from rowloom.schedules.tir.vectors import Expr, Statements, shuffle

ACTIVATION_EXTRAS = ("activation_scales", "activation_starts", "activation_totals")


def scaled_in_order(target: Target, body: Any) -> Any:
    """Each run is scaled before the next begins, or its scales and integer sums would wait on the stack."""

    def pinned(store: Any) -> Any:
        if not store.buffer.name.startswith("sums") or not isinstance(store.value, tirx.Add):
            return None
        value = target.primitives.in_order(store.value, reloads=False)
        return tirx.BufferStore(store.buffer, value, store.indices)

    return rewritten(body, tirx.BufferStore, pinned, "addition to sums")


def picking_tokens(target: Target, body: Any, tokens: int) -> Any:
    """The scales and sums of four tokens come in one vector, from which each instruction picks its lane."""
    code = Statements()
    loaded: dict[tuple[str, str, int], Expr] = {}

    def pick(load: Any) -> Expr:
        if load.source.name not in ACTIVATION_EXTRAS:
            return load
        *outer, token = load.indices
        first = min(int(token) & -4, tokens - 4)
        key = load.source.name, str(outer), first
        if key not in loaded:
            four = tirx.BufferLoad(load.source, [*outer, tirx.Ramp(first, 1, 4)])
            loaded[key] = code.let(target.primitives.in_order(four, reloads=False))
        return shuffle([loaded[key]], [int(token) - first])

    picked = tvm_ffi.structural_map(body, [(ir.TensorLoad, pick), (tirx.BufferStore, code.take)])
    if not loaded:
        raise LookupError("the kernel has no load of activation_scales to rewrite")
    return picked
