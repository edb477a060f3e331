"""64-bit Arm."""

from itertools import product

from rowloom.schedules.targets.portable import TileOperands, Totals, WithHalves
from rowloom.schedules.tir.vectors import Expr, byte_pattern, constant, llvm, shim, shuffle, unzipped, view_as


class Neon(WithHalves):
    table_bytes = 64
    register_class = "w"
    picks_lanes = True
    chains = 2
    prefetches_streams = False

    def search(self, table: bytes, index: Expr) -> Expr:
        parts = [byte_pattern(table[start : start + 16], 16) for start in range(0, len(table), 16)]
        return llvm("uint8x16", f"aarch64.neon.tbl{len(parts)}", *parts, index)

    def shift_within_bytes(self, words: Expr, count: int) -> Expr:
        # Zeros come into each byte, so LLVM drops a mask that would only clear those.
        shifted, amount = view_as("uint8", words), constant(abs(count), "uint8", 16)
        return view_as("int32", shifted >> amount if count > 0 else shifted << amount)

    def order(self, operands: TileOperands, tokens: int, vectors: int) -> list[tuple[int, ...]]:
        """Weights are used in the order of their addresses, so that one instruction loads two vectors."""
        turns = super().order(operands, tokens, vectors)
        if operands.by_step:
            return sorted(turns, key=lambda turn: (turn[2] // 2, turn[0], turn[2]))
        return sorted(turns, key=lambda turn: (turn[0] // 2, turn[2]))

    def preload(self, operands: TileOperands, tokens: int, step: int, vector: int) -> None:
        """Two neighbours that are wanted at the same time become one ldp."""
        pairs = []
        if not operands.by_step and step % 2 == 0 and step + 1 < operands.steps:
            pairs = [operands.weights(vector, step + half) for half in (0, 1)]
        elif (
            operands.by_step and operands.steps == 8 and step == vector == 0
        ):  # few tokens have room for a run
            pairs = [operands.activations(token, first, 4) for token in range(tokens) for first in (0, 4)]
        for value in pairs:
            operands.let(self.ready(value))

    def spread(self, operands: TileOperands, token: int, step: int) -> Expr:
        # The multiply instructions pick a lane by themselves, so one load serves four steps.
        if operands.steps % 4:
            return super().spread(operands, token, step)
        return shuffle([operands.activations(token, step - step % 4, 4)], [step % 4] * 4)

    def multiply_add_int16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        # Both become smlal, which picks a half of the activations' word by itself.
        for half in (0, 1):
            left = shuffle([view_as("int16", weights)], range(half, 8, 2))
            right = shuffle([view_as("int16", activations)], [half] * 4)
            total = total + llvm("int32x4", "aarch64.neon.smull", left, right)
        return total

    def multiply_add_bytes(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        return llvm(
            "int32x4", "aarch64.neon.sdot", total, view_as("int8", weights), view_as("int8", activations)
        )


class I8mm(Neon):
    def dot_zipped(self, totals: Totals, operands: TileOperands) -> Totals:
        """smmla multiplies 2 tokens by 2 rows over 8 columns."""
        let, tokens = operands.let, len(totals)
        # A last token without a partner is multiplied twice over, and its totals are not zipped.
        spare = [[constant(0, "int32", 4)] * len(totals[0]) for _ in range(2 * (tokens % 2))]
        squares = totals[: tokens & -2] + spare
        for step in range(0, operands.steps, 2):
            pairs = [operands.activations(m + step // 2 % 2, step & -4, 4) for m in range(0, tokens - 1, 2)]
            if spare:
                pairs.append(let(shuffle([operands.activations(tokens - 1, step, 2)] * 2, range(4))))
            for v, half, (i, pair) in product(range(len(totals[0])), (0, 1), enumerate(pairs)):
                if half == i == 0:
                    self.preload(operands, tokens, step, v)
                sides = (view_as("int8", side) for side in (operands.weights(v, step + half), pair))
                row = squares[2 * i + half]
                row[v] = let(self.in_order(llvm("int32x4", "aarch64.neon.smmla", row[v], *sides)))
        if spare:
            totals[-1] = [t + unzipped(*halves)[0] for t, *halves in zip(totals[-1], *spare, strict=True)]
        return totals

    def dot_bf16(self, totals: Totals, operands: TileOperands) -> Totals:
        def word(token: int, step: int) -> tuple[Expr, int]:
            if operands.steps % 4:
                return self.spread(operands, token, step), 0
            return operands.activations(token, step & -4, 4), step % 4

        return self.accumulate(totals, operands, lambda total, weights, at: _bfdot(total, weights, *at), word)


def _bfdot(total: Expr, weights: Expr, activations: Expr, lane: int) -> Expr:
    """In assembly, because LLVM does not find the form that picks a lane by itself."""
    source = f"""
        define <4 x float> @bfdot{lane}(<4 x float> %total, <4 x i32> %a, <4 x i32> %b) {{
          %sum = call <4 x float> asm "bfdot $0.4s, $2.8h, $3.2h[{lane}]", "=w,0,w,w"(
              <4 x float> %total, <4 x i32> %a, <4 x i32> %b)
          ret <4 x float> %sum
        }}"""
    return shim("float32x4", f"bfdot{lane}", source, total, weights, activations)
