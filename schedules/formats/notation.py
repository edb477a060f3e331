"""The notation in which a format says where the bits of a weight lie.

Formulas are evaluated at generation time for one row and column. A field yields no number but `Bits`,
which remember the stored bits that they came from.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest
from operator import xor

# A bit of a value: the XOR of these stored bits, each numbered 8 * byte + bit. Empty means zero.
Bit = frozenset[int]
ZERO: Bit = frozenset()

ELEMENT_BYTES = {
    "u8": 1,
    "i8": 1,
    "e8": 1,
    "u16": 2,
    "i16": 2,
    "f16": 2,
    "bf16": 2,
    "u32": 4,
    "i32": 4,
    "f32": 4,
}


@dataclass(frozen=True)
class Bits:
    """A stored value, least significant bit first."""

    bits: tuple[Bit, ...]
    kind: str = "u8"  # how to read the bits; e8 is the power of two 2 ** (e - 128)
    factor: int = 1  # the value is multiplied by this, modulo 256

    def __xor__(self, other: "Bits") -> "Bits":
        return Bits(tuple(a ^ b for a, b in zip_longest(self.bits, other.bits, fillvalue=ZERO)))

    def __add__(self, other: "Bits") -> "Bits":
        if any(a and b for a, b in zip(self.bits, other.bits, strict=False)):
            raise ValueError("a format may only add values whose bits do not overlap")
        return self ^ other

    def __rmul__(self, power_of_two: int) -> "Bits":
        if power_of_two.bit_count() != 1:
            raise ValueError(f"a format may only scale bits by a power of two, not by {power_of_two}")
        return Bits((ZERO,) * (power_of_two.bit_length() - 1) + self.bits)


@dataclass(frozen=True)
class Position:
    """A weight within its block, and the runs of columns that it belongs to."""

    r: int  # row within the group
    k: int  # column within the block
    b: int  # run of 32
    h: int  # run of 16
    o: int  # run of 8
    t: int  # run of 4, within its run of 32
    p: int  # the usual interleave: 4 columns of row 0, then the same 4 of row 1

    @classmethod
    def of(cls, row: int, column: int) -> "Position":
        return cls(
            row, column, column // 32, column // 16, column // 8, column // 4 % 8, 4 * row + column % 4
        )


@dataclass(frozen=True)
class Field:
    """An array within a block. Fields of the row header have negative offsets."""

    name: str
    kind: str
    count: int
    offset: int
    at: Position = Position.of(0, 0)

    @property
    def size(self) -> int:
        return self.count * ELEMENT_BYTES[self.kind]

    @property
    def offsets(self) -> range:
        return range(self.offset, self.offset + self.size)

    def __getitem__(self, index: int) -> Bits:
        if not 0 <= index < self.count:
            raise IndexError(f"{self.name} has no element {index}")
        width = 8 * ELEMENT_BYTES[self.kind]
        first = 8 * self.offset + width * index
        return Bits(tuple(frozenset([bit]) for bit in range(first, first + width)), self.kind)


def bits(value: Bits, first: int, count: int) -> Bits:
    return Bits(value.bits[first : first + count])


def join(*parts: Bits, kind: str = "u8") -> Bits:
    """One value from its parts, least significant first."""
    return Bits(tuple(bit for part in parts for bit in part.bits), kind)


def times(value: Bits, factor: int) -> Bits:
    """A byte times a constant, modulo 256."""
    return replace(value, factor=factor)


def seq(field: Field, item: int, width: int) -> Bits:
    """Items fill one byte after another."""
    return bits(field[item * width // 8], item * width % 8, width)


def plane(field: Field, item: int, width: int) -> Bits:
    """Items fill the low bits of all bytes first."""
    return bits(field[item % field.count], width * (item // field.count), width)


def nib32(field: Field) -> Bits:
    at = field.at
    return bits(field[16 * at.b + at.k % 16], 4 * (at.h % 2), 4)


def nib64(field: Field) -> Bits:
    at = field.at
    return bits(field[32 * (at.k // 64) + at.k % 32], 4 * (at.b % 2), 4)


def two128(field: Field) -> Bits:
    at = field.at
    return bits(field[32 * (at.k // 128) + at.k % 32], 2 * (at.b % 4), 2)


def nib_r4(field: Field) -> Bits:
    at = field.at
    return bits(field[64 * at.b + 32 * (at.t % 2) + 16 * (at.t // 4) + at.p], 4 * (at.t // 2 % 2), 4)


def nib_r8(field: Field) -> Bits:
    at = field.at
    return bits(field[32 * (at.t % 4) + at.p], 4 * (at.t // 4), 4)


def two_r4(field: Field) -> Bits:
    at = field.at
    return bits(field[32 * at.b + 16 * (at.t // 4) + at.p], 2 * (at.t % 4), 2)


def parity_sign(code: Bits, column: int) -> Bits:
    """Seven signs of a run of 8 are stored, and the eighth makes their count even."""
    return bits(Bits((*code.bits, reduce(xor, code.bits))), column % 8, 1)


def chain_sign(code: Bits, column: int) -> Bits:
    """Bit j of the code is the XOR of signs 0 to j."""
    return bits(code ^ 2 * code, column % 8, 1)
