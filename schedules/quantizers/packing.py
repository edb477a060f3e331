"""How a row's quantities make up the words of a block, worked out from the format's description."""

from collections import defaultdict
from dataclasses import dataclass

from rowloom.schedules.formats import Format
from rowloom.schedules.formats.notation import Field


@dataclass(frozen=True)
class Part:
    """`(quantity[index] & mask) << shift`, in which a negative shift goes right."""

    quantity: str
    index: int
    mask: int
    shift: int


@dataclass(frozen=True)
class PackedField:
    """A field that is laid out as [word][row of the group][byte]."""

    field: Field
    word_bytes: int
    words: list[list[Part]]


def packed_fields(format: Format) -> list[PackedField]:
    sources: dict[int, tuple[str, int, int]] = {}  # by stored bit of row 0
    for quantity in format.places:
        places = dict.fromkeys(format.locate(quantity, column) for column in range(format.columns))
        for index, place in enumerate(places):
            sources |= {stored: (quantity, index, bit) for bit, (stored,) in enumerate(place.bits)}
    return [_pack(field, format.rows, sources) for field in format.fields.values()]


def _pack(field: Field, rows: int, sources: dict[int, tuple[str, int, int]]) -> PackedField:
    limit = min(4, field.size // rows)
    size = next((n for n in range(1, limit) if 8 * (field.offset + n) not in sources), limit)
    words = []
    for start in range(field.offset, field.offset + field.size, rows * size):
        masks: dict[tuple[str, int, int], int] = defaultdict(int)
        for position in range(8 * size):
            quantity, index, bit = sources[8 * start + position]
            masks[quantity, index, position - bit] |= 1 << bit
        words.append([Part(quantity, index, mask, shift) for (quantity, index, shift), mask in masks.items()])
    return PackedField(field, size, words)
