"""To and from the order of `OperandLayout.zipped`. Tensor expressions see operands in their plain order."""

from typing import Any

from tvm import ir, tirx

from rowloom.schedules.tir.lowering import Parameters, View
from rowloom.schedules.tir.rewriting import rewritten
from rowloom.schedules.tir.vectors import Expr, Statements, unzipped, zipped

PIECE = 8  # bytes of a token that stay together


def zipping_codes(body: Any, _: Parameters) -> Any:
    """A `Stage.expand` for a kernel that stores `codes` one step after another."""
    code, held = Statements(), []

    def store(plain: Any) -> Any:
        if plain.buffer.name != "codes":
            return None
        held.append((code.let(plain.value), plain.indices))
        if len(held) % 2:
            return code.take()
        values, places = zip(*held[-2:], strict=True)
        pairs = zip(zipped(*values), places, strict=True)
        return code.take(*(tirx.BufferStore(plain.buffer, value, at) for value, at in pairs))

    return rewritten(body, tirx.BufferStore, store, "store to codes")


def zipped_token(token: Expr, tokens: Expr, block: Expr, chunk: Expr, slot: int) -> View:
    """A token's bytes as [block, chunk, vector, half, byte], where each token has a `slot` in a chunk."""
    half_stride = tirx.Select((token | 1) < tokens, slot, PIECE)
    return View(
        "activations", (token & -2) * slot + (token & 1) * PIECE, (block, chunk, 2 * PIECE, half_stride, 1)
    )


def unzipping_dots(body: Any, tokens: int) -> Any:
    """For integer sums that start at zero, and stay zipped until they become floats."""

    def unzip(cast: Any) -> Expr:
        load = cast.value
        if not isinstance(load, ir.TensorLoad) or load.source.name != "dots_local":
            return None
        *outer, token, vector, lanes = load.indices
        if (m := int(token)) | 1 == tokens:
            return cast
        first, second = (tirx.BufferLoad(load.source, [*outer, i, vector, lanes]) for i in (m & -2, m | 1))
        return unzipped(first, second)[m % 2].astype(cast.ty.dtype)

    return rewritten(body, tirx.Cast, unzip, "conversion of dots_local")
