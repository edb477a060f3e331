"""x86 with 256-bit vectors."""

from itertools import product

from rowloom.schedules.targets.portable import TileOperands, Totals, WithHalves
from rowloom.schedules.tir.vectors import Expr, byte_pattern, constant, llvm, shim, view_as


class X86(WithHalves):
    table_bytes = 16
    register_class = "v"

    def prefetch(self, address: Expr, level: int) -> Expr:
        # LLVM moves its own prefetches together. It keeps assembly in order with the loads around it.
        source = f"""
            define i32 @fetch{level}(i64 %address) {{
              %line = inttoptr i64 %address to ptr
              call void asm sideeffect "prefetcht{level - 1} $0", "*m"(ptr elementtype(i8) %line)
              ret i32 0
            }}"""
        return shim("int32", f"fetch{level}", source, address, pure=False)


class Avx2(X86):
    def search(self, table: bytes, index: Expr) -> Expr:
        return llvm("uint8x32", "x86.avx2.pshuf.b", byte_pattern(table, 32), index)

    def dot_bytes(self, totals: Totals, operands: TileOperands, largest: int | None) -> Totals:
        # Narrow weights let several steps add up in 16 bits before they are widened.
        together = min(operands.steps, 1 << (32767 // (2 * 127 * (largest or 128))).bit_length() - 1)
        let, ones = operands.let, constant(1, "int16", 16)
        for first in range(0, operands.steps, together):
            turns = list(product(range(first, first + together), range(len(totals))))
            if together == 2:  # the registers hold both steps' weights, but not every short total
                turns.sort(key=lambda turn: turn[1])
            short: dict[tuple[int, int], Expr] = {}
            for step, token in turns:
                word, row = let(self.spread(operands, token, step)), totals[token]
                for vector, total in enumerate(row):
                    pairs = self._pairs(operands.weights(vector, step), word, largest is None)
                    pairs = short[token, vector] = let(
                        self.in_order(short[token, vector] + pairs) if step > first else pairs
                    )
                    if step == first + together - 1:
                        row[vector] = let(
                            self.in_order(total + llvm("int32x8", "x86.avx2.pmadd.wd", pairs, ones))
                        )
        return totals

    def multiply_add_int16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        left, right = view_as("int16", weights), view_as("int16", activations)
        return total + llvm("int32x8", "x86.avx2.pmadd.wd", left, right)

    def _pairs(self, weights: Expr, activations: Expr, signed: bool) -> Expr:
        left, right = view_as("int8", weights), view_as("int8", activations)
        if signed:
            left, right = (llvm("int8x32", "x86.avx2.psign.b", side, left) for side in (left, right))
        return llvm("int16x16", "x86.avx2.pmadd.ub.sw", left, right)


class Vnni(Avx2):
    def dot_bytes(self, totals: Totals, operands: TileOperands, largest: int | None) -> Totals:
        return self.accumulate(totals, operands, self.multiply_add_bytes)

    def multiply_add_int16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        left, right = view_as("int16", weights), view_as("int16", activations)
        return llvm("int32x8", "x86.avx512.vpdpwssd.256", total, left, right)

    def multiply_add_bytes(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        left, right = view_as("int8", weights), view_as("int8", activations)
        return llvm("int32x8", "x86.avx512.vpdpbusd.256", total, left, right)
