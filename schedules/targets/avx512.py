"""x86 with 512-bit vectors."""

from collections.abc import Sequence

from rowloom.schedules.targets.avx2 import X86
from rowloom.schedules.tir.vectors import Expr, byte_pattern, llvm, shim, view_as

# TVM cannot pass LLVM's bfloat vectors.
_VDPBF16PS = """
    define <16 x float> @vdpbf16ps(<16 x float> %total, <16 x i32> %a, <16 x i32> %b) {
      %x = bitcast <16 x i32> %a to <32 x bfloat>
      %y = bitcast <16 x i32> %b to <32 x bfloat>
      %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
          <16 x float> %total, <32 x bfloat> %x, <32 x bfloat> %y)
      ret <16 x float> %sum
    }"""


class Vnni(X86):
    def search(self, table: bytes, index: Expr) -> Expr:
        return llvm("uint8x64", "x86.avx512.pshuf.b.512", byte_pattern(table, 64), index)

    def multiply_add_int16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        left, right = view_as("int16", weights), view_as("int16", activations)
        return llvm("int32x16", "x86.avx512.vpdpwssd.512", total, left, right)

    def multiply_add_bytes(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        left, right = view_as("int8", weights), view_as("int8", activations)
        return llvm("int32x16", "x86.avx512.vpdpbusd.512", total, left, right)


class Bf16(Vnni):
    """Also with VBMI's byte permutes."""

    table_bytes = 128
    search_ignores_high_bits = True

    def search(self, table: bytes, index: Expr) -> Expr:
        if len(table) <= 64:
            return llvm("uint8x64", "x86.avx512.permvar.qi.512", byte_pattern(table, 64), index)
        low, high = byte_pattern(table[:64], 64), byte_pattern(table[64:], 64)
        return llvm("uint8x64", "x86.avx512.vpermi2var.qi.512", low, index, high)

    def pick_bits(self, words: Expr, offsets: Sequence[int]) -> Expr:
        control = byte_pattern(bytes(half + offset for half in (0, 32) for offset in offsets), 64)
        return llvm("uint8x64", "x86.avx512.pmultishift.qb.512", control, view_as("uint8", words))

    def multiply_add_bf16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        return shim("float32x16", "vdpbf16ps", _VDPBF16PS, total, weights, activations)
