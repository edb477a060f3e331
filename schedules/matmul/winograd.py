"""Winograd's inner product, which trades one of two byte products for two byte additions:

    a0 * w0 + a1 * w1 = (a0 + w1) * (a1 + w0) - a0 * a1 - w0 * w1

It pays on CPUs that add on pipes of their own. Step s of a run's first half is paired with step s of its
second half. Their activations are stored with offsets that make the first sum an unsigned byte and the
second a signed one. The terms to take away belong to one token or one row, so they are computed once.
"""

from typing import Any

from tvm import tirx

from rowloom.schedules.microkernel.dots import Dot
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import HALF_STEPS, OperandLayout
from rowloom.schedules.tir.intrinsics import Operand, register_reduction
from rowloom.schedules.tir.vectors import Expr, Statements, view_as

BYTES = Dot("int8", 255)


def activation_offsets(operands: OperandLayout) -> tuple[int, int]:
    """What is added to a paired activation of the first half, and of the second."""
    return operands.activation_limit, operands.activation_limit - 128


def winograd_product(
    winograd_steps: int, w0: Expr, w1: Expr, a0: Expr, a1: Expr, step: Expr, j: Expr
) -> Expr:
    """The scalar meaning, for byte j of a word from each half."""
    first, second = ((a >> 8 * j) + (w >> 8 * j) for a, w in ((a0, w1), (a1, w0)))
    plain = BYTES.product(w0, a0, j) + BYTES.product(w1, a1, j)
    return tirx.Select(step < winograd_steps, (first & 255) * ((second << 24) >> 24), plain)


def winograd_intrinsic(target: Target, winograd_steps: int, tokens: int, vectors: int) -> str:
    """Like `tile_intrinsic`, for both halves of a run at once."""
    lanes, multiply_add = tirx.Ramp(0, 1, target.lanes), target.primitives.multiply_add_bytes

    def meaning(
        total: Expr, a0: Any, w1: Any, a1: Any, w0: Any, m: Expr, v: Expr, i: Expr, s: Expr, j: Expr
    ) -> Expr:
        return total + winograd_product(winograd_steps, w0[v, s, i], w1[v, s, i], a0[m, s], a1[m, s], s, j)

    def lower(totals: Any, a0: Any, w1: Any, a1: Any, w0: Any) -> Any:
        code = Statements()
        tile = {(m, v): totals[m, v, lanes] for m in range(tokens) for v in range(vectors)}
        # Paired steps alternate with the others, to keep both kinds of pipe busy.
        for step in sorted(
            range(HALF_STEPS), key=lambda s: s if s < winograd_steps else s - winograd_steps + 0.5
        ):
            rows = [[code.let(half[v, step, lanes]) for half in (w0, w1)] for v in range(vectors)]
            for m in range(tokens):
                first, second = (code.let(tirx.Broadcast(half[m, step], target.lanes)) for half in (a0, a1))
                for v, (low, high) in enumerate(rows):
                    if step < winograd_steps:
                        total = multiply_add(tile[m, v], _add_bytes(first, high), _add_bytes(second, low))
                    else:
                        total = multiply_add(multiply_add(tile[m, v], low, first), high, second)
                    tile[m, v] = code.let(target.primitives.in_order(total))
        return code.take(*(tirx.BufferStore(totals, total, [*at, lanes]) for at, total in tile.items()))

    halves = [
        Operand((tokens, HALF_STEPS), "int32"),
        Operand((vectors, HALF_STEPS, target.lanes), "int32"),
    ] * 2
    result = Operand((tokens, vectors, target.lanes), "int32", "local")
    name = f"paired_{winograd_steps}_{tokens}x{vectors}_{target.name}"
    return register_reduction(name, result, halves, [HALF_STEPS, BYTES.depth], meaning, lower)


def _add_bytes(first: Expr, second: Expr) -> Expr:
    return view_as("uint8", first) + view_as("uint8", second)


def _sum_of_bytes(word: Expr) -> Expr:
    """Codes are so narrow that the sum fits one byte."""
    pairs = word + (word >> 16)
    return (pairs + (pairs >> 8)) & 255


def row_excess(operands: OperandLayout, w0: Expr, w1: Expr) -> Expr:
    """What a paired word from each half adds to a row's sum, whatever the activations."""
    first, second = activation_offsets(operands)
    products = sum(((w0 >> 8 * j) & 255) * ((w1 >> 8 * j) & 255) for j in range(4))
    return products + first * _sum_of_bytes(w0) + second * _sum_of_bytes(w1)
