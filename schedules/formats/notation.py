"""The notation in which a format says where the bits of a weight lie.

Formulas are evaluated at generation time for one row and column. A field yields no number but `Bits`,
which remember the stored bits that they came from. docs/formats.md defines every name here.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from operator import xor

# A bit of a value: the XOR of these stored bits, each numbered 8 * byte + bit. Empty means zero.
Bit = frozenset[int]
ZERO: Bit = frozenset()

INTEGER_BYTES = {"u8": 1, "i8": 1, "u16": 2, "i16": 2, "u32": 4, "i32": 4}
# e8 is 2 ** (e - 128). e4m3 is the OCP's 8-bit float; ue4m3 is the same without a sign, and with 0 for NaN.
FLOAT_BYTES = {"e8": 1, "e4m3": 1, "ue4m3": 1, "f16": 2, "bf16": 2, "f32": 4}
ELEMENT_BYTES = INTEGER_BYTES | FLOAT_BYTES


class FormatError(ValueError):
    """A mistake in the description of a format."""


@dataclass(frozen=True)
class Bits:
    """A stored value, least significant bit first."""

    bits: tuple[Bit, ...]
    kind: str = "u8"  # how to read the bits. An integer is as wide as its bits, whatever its kind says.
    factor: int = 1  # the value is multiplied by this, modulo 256
    table: tuple[int, ...] = ()  # the value is this table's entry

    @property
    def is_float(self) -> bool:
        return self.kind in FLOAT_BYTES

    @property
    def is_signed(self) -> bool:
        return self.kind.startswith("i")

    def __xor__(self, other: "Bits") -> "Bits":
        return Bits(tuple(a ^ b for a, b in zip_longest(_plain(self), _plain(other), fillvalue=ZERO)))

    def __add__(self, other: "Bits") -> "Bits":
        if any(a and b for a, b in zip(_plain(self), _plain(other), strict=False)):
            raise FormatError("the bits of two added values overlap; multiply one by a larger power of two")
        _require_unsigned(self, other)
        return self ^ other

    def __mul__(self, power_of_two: int) -> "Bits":
        if not isinstance(power_of_two, int) or power_of_two < 1 or power_of_two.bit_count() != 1:
            raise FormatError("bits can only be multiplied by a power of two; arithmetic goes in the Scheme")
        _require_unsigned(self)
        return Bits((ZERO,) * (power_of_two.bit_length() - 1) + _plain(self))

    __rmul__ = __mul__


def _plain(value: Bits) -> tuple[Bit, ...]:
    """The bits of a value that is no more than its bits."""
    if not isinstance(value, Bits):
        raise FormatError(f"stored bits, such as Q[k], are needed in place of {type(value).__name__}")
    if value.factor != 1 or value.table:
        raise FormatError("times() and look_up() must be the last step of a place")
    return value.bits


def _require_unsigned(*values: Bits) -> None:
    if any(value.is_signed or value.is_float for value in values):
        raise FormatError("only unsigned bits add and multiply; put the parts together with join()")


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
            raise FormatError(f"{self.name}[{index}] is outside a field of {self.count} elements")
        width = 8 * ELEMENT_BYTES[self.kind]
        first = 8 * self.offset + width * index
        return Bits(tuple(frozenset([bit]) for bit in range(first, first + width)), self.kind)


def bits(value: Bits, first: int, count: int) -> Bits:
    """`count` bits from bit `first` up, as an unsigned integer."""
    if first < 0 or count < 1 or first + count > len(_plain(value)):
        raise FormatError(
            f"bits {first} to {first + count - 1} are outside a value of {len(value.bits)} bits"
        )
    return Bits(value.bits[first : first + count])


def join(*parts: Bits, kind: str = "u8") -> Bits:
    """One value from its parts, least significant first."""
    return Bits(tuple(bit for part in parts for bit in _plain(part)), kind)


def signed(value: Bits) -> Bits:
    """The same bits in two's complement."""
    return join(value, kind="i8")


def times(value: Bits, factor: int) -> Bits:
    """A byte times a constant, modulo 256."""
    return Bits(_plain(value), factor=factor % 256)


def look_up(table: Iterable[int], index: Bits) -> Bits:
    """A table's entry, for a scale or a bias."""
    return Bits(_plain(index), table=tuple(table))


def gray(value: Bits) -> Bits:
    """Each bit XOR the one above it."""
    return value ^ Bits(value.bits[1:])


def seq(field: Field, item: int, width: int) -> Bits:
    """Items follow one another, from the field's lowest bit up. One may go on in the next element."""
    size = 8 * ELEMENT_BYTES[field.kind]
    positions = range(item * width, (item + 1) * width)
    return join(*(bits(field[position // size], position % size, 1) for position in positions))


def plane(field: Field, item: int, width: int) -> Bits:
    """Items fill the low bits of all bytes first."""
    return bits(field[item % field.count], width * (item // field.count), width)


def nib32(field: Field) -> Bits:
    """In each run of 32 columns, 16 low nibbles and then the high nibbles of the same bytes."""
    at = field.at
    return bits(field[16 * at.b + at.k % 16], 4 * (at.h % 2), 4)


def nib64(field: Field) -> Bits:
    """In each run of 64 columns, 32 low nibbles and then the high nibbles of the same bytes."""
    at = field.at
    return bits(field[32 * (at.k // 64) + at.k % 32], 4 * (at.b % 2), 4)


def two128(field: Field) -> Bits:
    """In each run of 128 columns, the lowest two bits of 32 bytes, then their next two, and so on."""
    at = field.at
    return bits(field[32 * (at.k // 128) + at.k % 32], 2 * (at.b % 4), 2)


def nib_r4(field: Field) -> Bits:
    """The nibbles of ik_llama.cpp's groups of 4 rows."""
    at = field.at
    return bits(field[64 * at.b + 32 * (at.t % 2) + 16 * (at.t // 4) + at.p], 4 * (at.t // 2 % 2), 4)


def nib_r8(field: Field) -> Bits:
    """The nibbles of its groups of 8 rows."""
    at = field.at
    return bits(field[32 * (at.t % 4) + at.p], 4 * (at.t // 4), 4)


def two_r4(field: Field) -> Bits:
    """The bit pairs of its groups of 4 rows."""
    at = field.at
    return bits(field[32 * at.b + 16 * (at.t // 4) + at.p], 2 * (at.t % 4), 2)


def parity_sign(code: Bits, column: int) -> Bits:
    """Seven signs of a run of 8 are stored, and the eighth makes their count even."""
    return bits(Bits((*code.bits, reduce(xor, code.bits))), column % 8, 1)


def chain_sign(code: Bits, column: int) -> Bits:
    """Bit j of the code is the XOR of signs 0 to j."""
    return bits(code ^ 2 * code, column % 8, 1)
