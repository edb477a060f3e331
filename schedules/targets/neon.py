"""64-bit Arm."""

from rowloom.schedules.targets.portable import Operands, Totals, WithHalves
from rowloom.schedules.vectors import Expr, byte_pattern, llvm, shim, shuffle, view_as

# TVM cannot pass LLVM's bfloat vectors.
_BFDOT = """
    define <4 x float> @bfdot(<4 x float> %total, <4 x i32> %a, <4 x i32> %b) {
      %x = bitcast <4 x i32> %a to <8 x bfloat>
      %y = bitcast <4 x i32> %b to <8 x bfloat>
      %sum = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(
          <4 x float> %total, <8 x bfloat> %x, <8 x bfloat> %y)
      ret <4 x float> %sum
    }"""


class Neon(WithHalves):
    table_bytes = 64
    register_class = "w"

    def search(self, table: bytes, index: Expr) -> Expr:
        parts = [byte_pattern(table[start : start + 16], 16) for start in range(0, len(table), 16)]
        return llvm("uint8x16", f"aarch64.neon.tbl{len(parts)}", *parts, index)

    def spread(self, operands: Operands, token: int, step: int) -> Expr:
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
    def dot_bytes(self, totals: Totals, operands: Operands, largest: int | None) -> Totals:
        """smmla multiplies 2 tokens by 2 rows over 8 columns, so all three operands are zipped for it."""
        if len(totals) % 2:
            return super().dot_bytes(totals, operands, largest)
        let = operands.let

        def zipped(first: Expr, second: Expr, element: str) -> list[Expr]:
            sides = [view_as(element, first), view_as(element, second)]
            picks = {"int32": ([0, 4, 1, 5], [2, 6, 3, 7]), "int64": ([0, 2], [1, 3])}[element]
            return [let(view_as("int32", shuffle(sides, half))) for half in picks]

        tokens, vectors = range(0, len(totals), 2), range(len(totals[0]))
        squares = {(m, v): zipped(totals[m][v], totals[m + 1][v], "int64") for m in tokens for v in vectors}
        for step in range(0, operands.steps, 2):
            rows = [
                zipped(operands.weights(v, step), operands.weights(v, step + 1), "int32") for v in vectors
            ]
            for m in tokens:
                pair = let(
                    view_as("int8", shuffle([operands.activations(m + i, step, 2) for i in (0, 1)], range(4)))
                )
                for v in vectors:
                    squares[m, v] = [
                        let(llvm("int32x4", "aarch64.neon.smmla", square, pair, view_as("int8", two_rows)))
                        for square, two_rows in zip(squares[m, v], rows[v], strict=True)
                    ]
        for (m, v), (first, second) in squares.items():
            totals[m][v], totals[m + 1][v] = zipped(first, second, "int64")
        return totals

    def multiply_add_bf16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        return shim("float32x4", "bfdot", _BFDOT, total, weights, activations)
