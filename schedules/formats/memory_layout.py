"""The layout that a format gets in memory: the same bits, arranged so that they decode cheaply.

It follows from the format's description alone. One or two vectors' worth of rows are stored together, a
32-bit word of each and then the next word of each, so a vector is loaded with no shuffle.

- A float has an array to itself, from which one instruction converts a vector.
- Codes lie in the four bytes of a word as a dot product takes them. As many as fit stay in one piece, so that
  a mask and at most one shift reach them. The others fill the gaps that those leave.
- Small integer scales and flags lie side by side, likewise whole where they fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

from rowloom.schedules.formats.description import UNIT, Format, arguments
from rowloom.schedules.formats.notation import FLOAT_BYTES, Bits, Field

FLOAT_KINDS = ("f16", "bf16", "f32")

T = TypeVar("T")
Value = tuple[int, ...]  # stored bits of the source's row 0, least significant first
Plane = tuple[int, ...]  # one stored bit for each byte of a word


@dataclass(frozen=True)
class _Array:
    """A field of the layout. Each of its elements is stored for all rows before the next."""

    kind: str
    elements: Sequence[Value]


def has_memory_layout(format: Format) -> bool:
    """A field that no weight needs would be lost. In a user's format it can only be padding."""
    named = {name for formula in format.places.values() for name in arguments(formula)}
    return named >= format.fields.keys() or format.type_id is not None


class MemoryLayout(Format):
    def __init__(self, name: str, source: Format, rows: int) -> None:
        self.name, self.source = name, source
        self.scheme, self.places, self.rows, self.columns = source.scheme, source.places, rows, source.columns
        self.header_bytes = source.header_bytes * rows // source.rows
        self.block_bytes = source.block_bytes * rows // source.rows
        self._located = {}

    def locate(self, quantity: str, column: int, row: int = 0) -> Bits:
        def moved(stored: int) -> int:
            first, row_step = self._moves[stored]
            return first + row * row_step

        key = (quantity, column, row)
        if key not in self._located:
            place = self.source.locate(quantity, column)
            self._located[key] = replace(place, bits=tuple(frozenset(map(moved, bit)) for bit in place.bits))
        return self._located[key]

    @cached_property
    def fields(self) -> dict[str, Field]:  # type: ignore[override]
        fields, offset = {}, -self.header_bytes
        for index, array in enumerate(self._arrays):
            field = Field(f"F{index}", array.kind, self.rows * len(array.elements), offset)
            fields[field.name], offset = field, offset + field.size
        return fields

    @cached_property
    def _arrays(self) -> list[_Array]:
        """Designed on first use, as a program that finds its kernels in the cache needs none of this."""
        return _design(self.source)

    @cached_property
    def _moves(self) -> dict[int, tuple[int, int]]:
        """For each stored bit of the source: where row 0 has it here, and how much further each next row."""
        return {
            stored: (8 * field.offset + self.rows * index * len(element) + position, len(element))
            for field, array in zip(self.fields.values(), self._arrays, strict=True)
            for index, element in enumerate(array.elements)
            for position, stored in enumerate(element)
        }


def _design(source: Format) -> list[_Array]:
    """The header's arrays, then the block's in the order in which a kernel first reads them."""
    header: list[_Array] = []
    floats: list[_Array] = []
    in_header: list[Value] = []
    small: list[Value] = []
    codes: list[list[list[Plane]]] = [[] for _ in range(source.columns // UNIT)]  # by unit
    coding = arguments(source.scheme.code) if source.scheme.code else ()
    seen: set[int] = set()
    for quantity in source.places:
        kind, units = source.locate(quantity, 0).kind, _new_values(source, quantity, seen)
        values = list(chain(*units))
        if not values:
            continue
        if kind in FLOAT_KINDS and {len(value) for value in values} == {8 * FLOAT_BYTES[kind]}:
            (header if values[0][0] < 0 else floats).append(_Array(kind, values))
        elif values[0][0] < 0:
            in_header += values
        elif quantity in coding:
            for own, unit in zip(codes, units, strict=True):
                planes, odd = _in_fours(unit)
                own += planes
                small += odd
        else:
            small += values
    words, spare = _pack_codes(list(chain(*codes)))
    unused_in_header, unused = _unused(source, seen)
    block = [*floats, *_pack_small([*small, *spare, unused]), _Array("u32", words)]
    if _has_gray_codes(source):
        block = [_Array("u32", list(map(tuple, _cut(list(range(8 * source.block_bytes)), 32))))]
    return [
        array for array in (*header, *_pack_small([*in_header, unused_in_header]), *block) if array.elements
    ]


def _unused(source: Format, seen: set[int]) -> tuple[Value, Value]:
    """Stand-ins for the bits of a row's header, and of its block, that mean nothing."""
    in_header = 8 * source.header_bytes // source.rows - sum(stored < 0 for stored in seen)
    in_block = 8 * source.block_bytes // source.rows - sum(stored >= 0 for stored in seen)
    return (8 * source.block_bytes,) * in_header, (8 * source.block_bytes,) * in_block


def _has_gray_codes(source: Format) -> bool:
    """Each bit of such a code needs its neighbours, so the words stay as they are."""
    stored_code = source.locate(source.scheme.code_quantities[0], 0)
    return source.rows == 1 and source.block_bytes % 4 == 0 and any(len(bit) > 1 for bit in stored_code.bits)


def _new_values(source: Format, quantity: str, seen: set[int]) -> list[list[Value]]:
    """For each unit of columns, the stored bits that each column's value adds to those `seen`."""
    units = []
    for first in range(0, source.columns, UNIT):
        places = [source.locate(quantity, column).bits for column in range(first, first + UNIT)]
        values = []
        for place in places:
            new = tuple(dict.fromkeys(stored for bit in place for stored in sorted(bit - seen)))
            seen.update(new)
            values += [new] if new else []
        if len(values) > 4 and any(len(bit) > 1 for place in places for bit in place):
            # Signs that are coded together are also decoded together, a byte for each run of 8.
            stored, size = tuple(chain(*values)), -(-sum(map(len, values)) // 4)
            values = [stored[start : start + size] for start in range(0, len(stored), size)]
        units.append(values)
    return units


def _in_fours(values: list[Value]) -> tuple[list[list[Plane]], list[Value]]:
    """The planes of each four values, at most a byte's worth together, and the values that are left over."""
    codes: list[list[Plane]] = []
    odd: list[Value] = []
    for first in range(0, len(values), 4):
        four = values[first : first + 4]
        if len(four) == 4 and len({len(value) for value in four}) == 1:
            codes += _cut(list(zip(*four, strict=True)), 8)
        else:
            odd += four
    return codes, odd


def _pack_codes(codes: list[list[Plane]]) -> tuple[list[Value], list[Value]]:
    """Words, each from as few consecutive codes as fill whole ones, and the planes that fill no word."""
    words: list[Value] = []
    waiting: list[list[Plane]] = []
    spare: list[Plane] = []
    for code in codes:
        waiting.append(code)
        count = sum(map(len, waiting))
        if count % 8 == 0 or code is codes[-1]:
            bins, spare = _pack(waiting, [8] * (count // 8))
            words += [tuple(plane[byte] for byte in range(4) for plane in planes) for planes in bins]
            waiting = []
    return words, spare


def _pack_small(values: list[Value]) -> list[_Array]:
    """Whole words, then a half and a byte if so much is left."""
    count = sum(map(len, values))
    sizes = [32] * (count // 32) + [size for size in (16, 8) if count & size]
    bins, _ = _pack(values, sizes)
    return [_Array(f"u{size}", [tuple(b) for b in bins if len(b) == size]) for size in (32, 16, 8)]


def _pack(items: Sequence[Sequence[T]], sizes: Sequence[int]) -> tuple[list[list[T]], list[T]]:
    """Fill bins of these sizes: first with the items that fit whole, then with pieces of the others."""
    bins: list[list[T]] = [[] for _ in sizes]
    pieces: list[T] = []
    for item in items:
        roomy = (b for b, size in zip(bins, sizes, strict=True) if len(b) + len(item) <= size)
        next(roomy, pieces).extend(item)
    for b, size in zip(bins, sizes, strict=True):
        room = size - len(b)
        b += pieces[:room]
        del pieces[:room]
    return bins, pieces


def _cut(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
