"""The weights of a block as the operands of dot products: codes, scales and biases."""

from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from rowloom.schedules.decode.grids import grid_codes
from rowloom.schedules.decode.moves import Mover, packed
from rowloom.schedules.decode.numbers import as_float
from rowloom.schedules.formats import UNIT
from rowloom.schedules.formats.description import Formula, arguments
from rowloom.schedules.formats.notation import ZERO, Bit, Bits
from rowloom.schedules.tir.vectors import Expr, byte_pattern, constant, convert, shift_right, view_as


class Decoder:
    """Decodes one vector of rows. Integer codes come out with `zero` added."""

    def __init__(self, mover: Mover, zero: int) -> None:
        self.mover, self.zero, self.let, self.primitives = mover, zero, mover.let, mover.primitives
        self.format = mover.memory.format
        self.word, self.evaluate = cache(self._word), cache(self._evaluate)
        self._number = cache(partial(as_float, mover))

    def _word(self, element: str, column: int) -> Expr:
        """The operand that starts at `column`: four codes, two bf16 values or a float."""
        if element == "int8":
            return self.let(view_as("int32", self._codes(column)))
        if element == "bf16":
            return self.mover.lane(packed([self.format.locate("v", column + j).bits for j in (0, 1)], 16))
        return self._number(self.format.locate("v", column))

    def _evaluate(self, formula: Formula, column: int) -> Expr:
        """A scheme's scale or bias for the run that starts at `column`."""
        value = formula(*(self._quantity(name, column) for name in arguments(formula)))
        if isinstance(value, int | float):
            value = tirx.Broadcast(tirx.const(value, "float32"), self.primitives.lanes)
        return self.let(value)

    def _quantity(self, name: str, column: int) -> Expr:
        place, run = self.format.locate(name, column), self.format.scale_run
        is_byte = place.kind == "u8" and len(place.bits) <= 8 and not place.table
        if is_byte and self.format.columns % (4 * run) == 0 and self.mover.cost(place.bits) > 1:
            # Putting the pieces of four runs together costs as much as doing so for one.
            first = column - column % (4 * run)
            four = packed([self.format.locate(name, first + run * i).bits for i in range(4)])
            if self.mover.cost(four) <= self.mover.cost(place.bits) + 1:
                value = shift_right(self.mover.lane(four), 8 * ((column - first) // run)) & 255
                return convert("float32", value)
        return self._number(place)

    def _codes(self, column: int) -> Expr:
        stored, *flags = self.format.scheme.code_quantities
        plain, *flagged = self.format.code_tables + self.zero
        codes = self._mapped(stored, column, plain)
        if not flags:
            return codes
        codes, unit = self.let(codes), column - column % UNIT
        among = tuple(self.format.locate(flags[0], unit + k).bits[0] for k in range(UNIT))
        flag = self.mover.test(among[column - unit :][:4], among)
        if len(steps := set(flagged[0] - plain)) == 1:
            step, none = (constant(int(n), "uint8", 4 * self.primitives.lanes) for n in (steps.pop(), 0))
            return codes + tirx.Select(flag, step, none)
        if set(flagged[0] + plain) == {2 * self.zero}:
            return tirx.Select(flag, constant(2 * self.zero, "uint8") - codes, codes)
        return tirx.Select(flag, self.let(self._mapped(stored, column, flagged[0])), codes)

    def _mapped(self, quantity: str, column: int, table: NDArray[np.int64]) -> Expr:
        """`table[stored code]` for four columns, in the cheapest way that the table allows."""
        if self.format.scheme.grid:
            return grid_codes(self.mover, quantity, column, table)
        places = [self.format.locate(quantity, column + j) for j in range(4)]
        steps, first = np.diff(table) % 256, constant(int(table[0]), "uint8")
        step = int(steps[0])
        if (steps == step).all() and step.bit_count() == 1 and step * len(table) <= 256:
            # The bits are moved anyway, so a step that is a power of two costs nothing.
            stored = self._stored(places, step.bit_length() - 1)
            return stored + first if table[0] % 256 else stored
        if np.count_nonzero(steps) <= 2:
            stored, codes = self._stored(places), tirx.Broadcast(first, 4 * self.primitives.lanes)
            for edge in map(int, np.flatnonzero(steps)):
                above = convert("uint8", stored > constant(edge, "uint8"))
                codes = codes + above * constant(int(steps[edge]), "uint8")
            return codes
        wraps = self.primitives.search_ignores_high_bits and len(table) <= self.primitives.table_bytes
        stored = self._stored(places, clean=not wraps)
        return self.primitives.look_up(self.let, table.astype(np.uint8).tobytes(), stored)

    def _stored(self, places: list[Bits], shift: int = 0, clean: bool = True) -> Expr:
        """Four columns' stored codes as bytes. A bit that would need a shift per column is tested instead."""
        columns = [(ZERO,) * shift + place.bits for place in places]
        planes = list(zip(*columns, strict=True))
        scattered = [i for i, plane in enumerate(planes) if _is_scattered(plane)]
        shifted = [[ZERO if i in scattered else bit for i, bit in enumerate(column)] for column in columns]
        stored = view_as("uint8", self.mover.lane(packed(shifted), clean or bool(scattered)))
        for i in scattered:
            stored = tirx.Select(self.mover.test(planes[i]), stored | constant(1 << i, "uint8"), stored)
        factors = bytes(place.factor for place in places)
        if set(factors) != {1}:
            stored = self.let(stored) * byte_pattern(factors, 4 * self.primitives.lanes)
        return self.let(stored)


def _is_scattered(plane: tuple[Bit, ...]) -> bool:
    """Whether the same bit of four codes lies at different heights within its bytes."""
    return all(len(bit) == 1 for bit in plane) and len({min(bit) % 8 for bit in plane}) > 1
