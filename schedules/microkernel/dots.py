"""The dot products of a register tile, as tensor intrinsics for any target.

A tile is `totals[token, vector, lane] += weights[vector, step, lane] . activations[token, step]`. A step is
a 32-bit word: four bytes, two 16-bit values or one float.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from tvm import tirx

from rowloom.schedules.targets import Target
from rowloom.schedules.targets.portable import TileOperands
from rowloom.schedules.tir.intrinsics import Operand, register_reduction
from rowloom.schedules.tir.vectors import Expr, Statements, view_as


@dataclass(frozen=True)
class Dot:
    element: Literal["int8", "int16", "bf16", "f32"]
    largest: int | None = None  # of unsigned weight bytes; None if they are signed
    zipped: bool = False  # the operands are stored as `OperandLayout.zipped` says

    @property
    def depth(self) -> int:
        """Columns in a word."""
        return {"int8": 4, "int16": 2, "bf16": 2, "f32": 1}[self.element]

    @property
    def word(self) -> str:
        return "float32" if self.element == "f32" else "int32"

    @property
    def total(self) -> str:
        return "int32" if self.element in ("int8", "int16") else "float32"

    def product(self, weights: Expr, activations: Expr, j: Expr) -> Expr:
        """The scalar meaning: item j of one word times item j of another."""
        if self.element == "f32":
            return weights * activations
        if self.element == "bf16":
            left, right = (view_as("float32", (word >> 16 * j) << 16) for word in (weights, activations))
            return left * right
        if self.element == "int16":
            return ((weights << 16 - 16 * j) >> 16) * ((activations << 16 - 16 * j) >> 16)
        signed = [(word << 24 - 8 * j) >> 24 for word in (weights, activations)]
        return (signed[0] if self.largest is None else signed[0] & 255) * signed[1]


def tile_intrinsic(
    target: Target,
    dot: Dot,
    tokens: int,
    vectors: int,
    steps: int,
    scope: str = "global",
    by_step: bool = False,
) -> str:
    """An intrinsic for the loops (token, vector, lane, step, item), whose totals have the scope "local".

    The two inputs may have more axes in front. `scope` is that of the weights.
    """
    lanes = tirx.Ramp(0, 1, target.lanes)

    def meaning(
        total: Expr, weights: Any, activations: Any, m: Expr, v: Expr, lane: Expr, s: Expr, j: Expr
    ) -> Expr:
        return total + dot.product(weights[v, s, lane], activations[m, s], j)

    def lower(totals: Any, weights: Any, activations: Any) -> Any:
        code = Statements()
        operands = TileOperands(
            code.let,
            steps,
            cache(lambda v, s: code.let(weights[v, s, lanes])),
            cache(lambda m, s, count: code.let(activations[m, tirx.Ramp(s, 1, count) if count > 1 else s])),
            by_step,
        )
        tile = [[totals[m, v, lanes] for v in range(vectors)] for m in range(tokens)]
        if dot.zipped:
            tile = target.primitives.dot_zipped(tile, operands)
        elif dot.element == "int8":
            tile = target.primitives.dot_bytes(tile, operands, dot.largest)
        elif dot.element == "int16":
            tile = target.primitives.accumulate(tile, operands, target.primitives.multiply_add_int16)
        elif dot.element == "bf16":
            tile = target.primitives.dot_bf16(tile, operands)
        else:
            tile = target.primitives.dot_floats(tile, operands)
        stores = [
            tirx.BufferStore(totals, tile[m][v], [m, v, lanes]) for m in range(tokens) for v in range(vectors)
        ]
        return code.take(*stores)

    return register_reduction(
        f"dot_{tokens}x{vectors}x{steps}_{dot.element}_{dot.largest}_{dot.zipped}_{scope}_{by_step}_{target.name}",
        Operand((tokens, vectors, target.lanes), dot.total, "local"),
        [Operand((vectors, steps, target.lanes), dot.word, scope), Operand((tokens, steps), dot.word)],
        [steps, dot.depth],
        meaning,
        lower,
    )
