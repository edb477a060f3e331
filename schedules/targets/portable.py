"""Every vector primitive, in terms that LLVM lowers for any CPU. A target overrides what it does better."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from tvm import tirx

from rowloom.schedules.tir.vectors import (
    Expr,
    Let,
    constant,
    convert,
    lanes_of,
    shift_right,
    shim,
    shuffle,
    typed,
    view_as,
)

Totals = list[list[Expr]]  # [token][vector of rows]


@dataclass(frozen=True)
class TileOperands:
    """Both sides of a register tile's dot products. A step is one 32-bit word of each row and token."""

    let: Let
    steps: int
    weights: Callable[[int, int], Expr]  # (vector, step): a word from each of `lanes` rows
    activations: Callable[[int, int, int], Expr]  # (token, step, count): consecutive words
    # Whether in memory a step of two vectors lies together, or else two steps of a vector.
    by_step: bool = False


def _llvm_type(vector: Expr) -> str:
    dtype = vector.ty.dtype
    return f"<{dtype.lanes} x {'float' if 'float' in str(dtype) else f'i{dtype.bits}'}>"


class Portable:
    # Bytes of table that one instruction searches.
    table_bytes = 0
    search_ignores_high_bits = False
    register_class = ""  # of vectors, as inline assembly names it
    prefetches_streams = True  # else consecutive addresses are left to the CPU's own prefetcher
    chains = 4  # independent integer sums that keep the multipliers busy
    picks_lanes = False  # activations stay in registers for several steps, so weights pass one at a time

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes

    def in_order(self, value: Expr, reloads: bool = True) -> Expr:
        """The same vector, computed just here. Left alone, LLVM loads far ahead and runs out of registers.

        With `reloads`, what was loaded before and is loaded again does not wait in a register.
        """
        if not self.register_class:
            return value
        dtype, kind = value.ty.dtype, _llvm_type(value)
        name = f"keep_{dtype}" + "_loaded" * (not reloads)
        effects = "" if reloads else "memory(inaccessiblemem: readwrite)"
        source = f"""
            define {kind} @{name}({kind} %value) {{
              %same = call {kind} asm sideeffect "", "={self.register_class},0"({kind} %value) {effects}
              ret {kind} %same
            }}"""
        return shim(str(dtype), name, source, value, pure=False)

    def ready(self, value: Expr) -> Expr:
        """A call by which a vector is in a register. LLVM would load it only at its first use."""
        name, kind = f"ready_{value.ty.dtype}", _llvm_type(value)
        source = f"""
            define i32 @{name}({kind} %value) {{
              call void asm sideeffect "", "{self.register_class}"({kind} %value)
                  memory(inaccessiblemem: readwrite)
              ret i32 0
            }}"""
        return shim("int32", name, source, value, pure=False)

    # Dot products

    def spread(self, operands: TileOperands, token: int, step: int) -> Expr:
        """One word of activations in every lane."""
        return tirx.Broadcast(operands.activations(token, step, 1), self.lanes)

    def accumulate(
        self,
        totals: Totals,
        operands: TileOperands,
        multiply_add: Callable[..., Expr],
        word: Callable[[int, int], Expr] | None = None,
    ) -> Totals:
        """Apply `multiply_add(total, weights, word(token, step))` over a tile, one step after another."""
        # A small tile has too few accumulators to hide the instruction's latency. Floats keep one order.
        size, exact = len(totals) * len(totals[0]), "int" in str(totals[0][0].ty.dtype)
        ways = max(1, min(self.chains // size, operands.steps // 4)) if exact else 1
        zero = tirx.Broadcast(tirx.const(0, str(totals[0][0].ty.dtype).split("x")[0]), self.lanes)
        chains = [totals, *([[zero] * len(row) for row in totals] for _ in range(ways - 1))]
        word = word or cache(lambda token, step: operands.let(self.spread(operands, token, step)))
        turns = self.order(operands, len(totals), len(totals[0]))
        for step, token, vector in turns:
            if token == 0:
                self.preload(operands, len(totals), step, vector)
            row, activations = chains[step % ways][token], word(token, step)
            total = multiply_add(row[vector], operands.weights(vector, step), activations)
            row[vector] = operands.let(self.in_order(total))
        return [
            [sum(parts[1:], parts[0]) for parts in zip(*rows, strict=True)]
            for rows in zip(*chains, strict=True)
        ]

    def preload(self, operands: TileOperands, tokens: int, step: int, vector: int) -> None:
        """Load ahead of need, before the first multiplication of that step and vector."""

    def order(self, operands: TileOperands, tokens: int, vectors: int) -> list[tuple[int, ...]]:
        """The (step, token, vector) of each multiplication of a tile, in the order of their instructions."""
        return list(product(range(operands.steps), range(tokens), range(vectors)))

    def dot_bytes(self, totals: Totals, operands: TileOperands, largest: int | None) -> Totals:
        """Four signed activation bytes a step, times weights in [0, largest], or signed if that is None."""
        return self.accumulate(totals, operands, self.multiply_add_bytes)

    def dot_zipped(self, totals: Totals, operands: TileOperands) -> Totals:
        """Signed bytes, with all three operands as `OperandLayout.zipped` says. For targets that zip."""
        raise NotImplementedError

    def multiply_add_bytes(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        left, right = (view_as("int16", words) for words in (weights, activations))
        pairs = view_as("int32", ((left << 8) >> 8) * ((right << 8) >> 8) + (left >> 8) * (right >> 8))
        return total + ((pairs << 16) >> 16) + (pairs >> 16)

    def multiply_add_int16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        """Two signed 16-bit products in each lane. In this form, LLVM finds SSE2's pmaddwd."""
        left, right = (convert("int32", view_as("int16", words)) for words in (weights, activations))
        even, odd = (shuffle([left * right], range(first, 2 * self.lanes, 2)) for first in (0, 1))
        return total + (even + odd)

    def dot_floats(self, totals: Totals, operands: TileOperands) -> Totals:
        """One float a step, given as words or as floats."""
        return self.accumulate(
            totals, operands, lambda t, w, a: t + view_as("float32", w) * view_as("float32", a)
        )

    def dot_bf16(self, totals: Totals, operands: TileOperands) -> Totals:
        """Two bf16 values a step."""
        return self.accumulate(totals, operands, self.multiply_add_bf16)

    def multiply_add_bf16(self, total: Expr, weights: Expr, activations: Expr) -> Expr:
        for left, right in ((weights << 16, activations << 16), (weights & -0x10000, activations & -0x10000)):
            total = total + view_as("float32", left) * view_as("float32", right)
        return total

    def prefetch(self, address: Expr, level: int) -> Expr:
        """Start bringing the line at an int64 address into the first or second level of the cache."""
        return tirx.call_llvm_intrin(
            "void", "llvm.prefetch", tirx.reinterpret("handle", address), 0, 4 - level, 1
        )

    def shift_within_bytes(self, words: Expr, count: int) -> Expr:
        """`shift_right`, for a caller that keeps only the bits that stay in their byte."""
        return shift_right(words, count)

    # Look-ups

    def gather(self, table: Sequence[int], index: Expr) -> Expr:
        """A 32-bit entry of a constant table for each lane."""
        n, entries = lanes_of(index), ", ".join(f"i32 {entry}" for entry in table)
        name = f"gather{n}_{zlib.crc32(entries.encode()):x}"
        source = f"""
            @{name}.table = private constant [{len(table)} x i32] [{entries}]
            define <{n} x i32> @{name}(<{n} x i32> %index) {{
              %at = getelementptr i32, ptr @{name}.table, <{n} x i32> %index
              %found = call <{n} x i32> @llvm.masked.gather.v{n}i32.v{n}p0(
                  <{n} x ptr> align 4 %at, <{n} x i1> splat (i1 true), <{n} x i32> poison)
              ret <{n} x i32> %found
            }}"""
        return shim(typed("int32", n), name, source, index)

    def look_up(self, let: Let, table: bytes, index: Expr) -> Expr:
        """`table[index]` for each byte. The table's length is a power of two, and no index is past it."""
        if not self.table_bytes:
            return convert("uint8", self.gather(list(table), convert("int32", index)))
        if len(table) <= self.table_bytes:
            return self.search(table, index)
        half = len(table) // 2
        upper = (index & constant(half, "uint8")) != constant(0, "uint8")
        if half > self.table_bytes or not self.search_ignores_high_bits:
            index = let(index & constant(half - 1, "uint8"))
        return tirx.Select(
            upper, self.look_up(let, table[half:], index), self.look_up(let, table[:half], index)
        )

    def search(self, table: bytes, index: Expr) -> Expr:
        """A look-up in at most `table_bytes` entries. Only targets that state such a size have one."""
        raise NotImplementedError

    def pick_bits(self, words: Expr, offsets: Sequence[int]) -> Expr:
        """Byte j of each lane gets the lane's bits from `offsets[j]` up; past its top they are undefined."""
        picked = [(words >> offset & 255) << 8 * j for j, offset in enumerate(offsets)]
        return view_as("uint8", picked[0] | picked[1] | picked[2] | picked[3])

    def shuffle_in_lanes(self, words: Expr, sources: Sequence[int]) -> Expr:
        """Byte j of each lane becomes its byte `sources[j]`."""
        picks = [4 * lane + source for lane in range(self.lanes) for source in sources]
        return view_as("int32", shuffle([view_as("uint8", words)], picks))

    # Conversions. These take scalars too, so that tensor expressions can use them.

    def half_to_float(self, bits: Expr) -> Expr:
        """From uint16. Without the instruction, LLVM would call a function for each lane."""
        wide = convert("int32", bits)
        magnitude = view_as("int32", view_as("float32", (wide & 0x7FFF) << 13) * 2.0**112)
        special = (((wide & 0x7FFF) + 0x400) << 16 >> 31) & 0x7F800000
        return view_as("float32", magnitude | special | (wide & 0x8000) << 16)

    def float_to_half(self, value: Expr) -> Expr:
        """To uint16, rounding to nearest even."""
        return view_as("uint16", convert("float16", value))

    def float_to_bf16(self, value: Expr) -> Expr:
        """To uint16, rounding to nearest even. The x86 instruction for this would flush subnormals."""
        bits = view_as("int32", value)
        rounded = view_as("int32", view_as("uint32", bits) + view_as("uint32", 0x7FFF + ((bits >> 16) & 1)))
        return convert(
            "uint16", tirx.Select((bits & 0x7FFFFFFF) > 0x7F800000, bits | 0x400000, rounded) >> 16
        )


class WithHalves(Portable):
    """A CPU that converts 16-bit floats by itself."""

    def half_to_float(self, bits: Expr) -> Expr:
        return convert("float32", view_as("float16", bits))
