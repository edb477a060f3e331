"""Layouts for memory only, for the types that have no interleaved twin and decode slowly without one."""

from dataclasses import replace

from rowloom.schedules.formats.description import Format
from rowloom.schedules.formats.notation import ELEMENT_BYTES, Bits
from rowloom.schedules.formats.plain import F16, F32, Q4_1, Q5_1
from rowloom.schedules.formats.tables import IQ6_K

ROWS = 16


class Wide(Format):
    """A format's fields for 16 rows: a float or four bytes of each row, then the next of each."""

    def __init__(self, base: Format) -> None:
        fields = ", ".join(f"{f.name} {f.kind}[{ROWS * f.count}]" for f in base.fields.values())
        super().__init__(f"{base.name}_W{ROWS}", base.scheme, fields, ROWS, base.columns, **base.places)
        self.base = base
        # For each byte of the base: where row 0 has it, and how much further each next row.
        self._moves = {
            field.offset + at: (ROWS * (field.offset + at - at % piece) + at % piece, piece)
            for field in base.fields.values()
            for piece in [ELEMENT_BYTES[field.kind] if "f" in field.kind else min(4, field.size)]
            for at in range(field.size)
        }

    def locate(self, quantity: str, column: int, row: int = 0) -> Bits:
        def moved(stored: int) -> int:
            first, step = self._moves[stored // 8]
            return 8 * (first + row * step) + stored % 8

        place = self.base.locate(quantity, column)
        return replace(place, bits=tuple(frozenset(map(moved, bit)) for bit in place.bits))


F32_W16, F16_W16, Q4_1_W16, Q5_1_W16, IQ6_K_W16 = map(Wide, (F32, F16, Q4_1, Q5_1, IQ6_K))
