"""The weights of a block as the operands of dot products: codes, scales and biases."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from rowloom.schedules.decode.grids import grid_codes
from rowloom.schedules.decode.moves import Mover, packed
from rowloom.schedules.formats import UNIT
from rowloom.schedules.formats.description import Formula, arguments
from rowloom.schedules.formats.notation import ZERO, Bit, Bits
from rowloom.schedules.tir.vectors import Expr, constant, convert, shift_right, view_as


class Decoder:
    """Decodes one vector of rows. Integer codes come out with `zero` added."""

    def __init__(self, mover: Mover, zero: int) -> None:
        self.mover, self.zero, self.let, self.primitives = mover, zero, mover.let, mover.primitives
        self.format = mover.memory.format
        self.word, self.evaluate = cache(self._word), cache(self._evaluate)
        self._number = cache(self._as_float)

    def _word(self, element: str, column: int) -> Expr:
        """The operand that starts at `column`: four codes, two bf16 values or a float."""
        if element == "int8":
            return self.let(view_as("int32", self._codes(column)))
        if element == "bf16":
            return self.mover.lane(packed([self.format.locate("v", column + j).bits for j in (0, 1)], 16))
        return self._number(self.format.locate("v", column))

    def _evaluate(self, formula: Formula, column: int) -> Expr:
        """A scheme's scale or bias for the run that starts at `column`."""
        return self.let(formula(*(self._quantity(name, column) for name in arguments(formula))))

    def _quantity(self, name: str, column: int) -> Expr:
        place, run = self.format.locate(name, column), self.format.scale_run
        if place.kind == "u8" and self.format.columns >= 4 * run and self.mover.cost(place.bits) > 1:
            # Putting the pieces of four runs together costs as much as doing so for one.
            first = column - column % (4 * run)
            four = packed([self.format.locate(name, first + run * i).bits for i in range(4)])
            if self.mover.cost(four) <= self.mover.cost(place.bits) + 1:
                value = shift_right(self.mover.lane(four), 8 * ((column - first) // run)) & 255
                return convert("float32", value)
        return self._number(place)

    def _as_float(self, place: Bits) -> Expr:
        if place.kind == "f16":
            return self.let(self.primitives.half_to_float(self.let(self.mover.halves(place.bits))))
        at_top = (ZERO,) * (32 - len(place.bits)) + place.bits
        if place.kind in ("f32", "bf16"):
            return self.let(view_as("float32", self.mover.lane(at_top)))
        if place.kind == "i8":
            return self.let(convert("float32", self.mover.lane(at_top, False) >> 24))
        value = self.mover.lane(place.bits)
        if place.kind == "e8":
            return self.let(view_as("float32", tirx.Select(value < 2, (value + 1) << 21, (value - 1) << 23)))
        return self.let(convert("float32", value))

    def _codes(self, column: int) -> Expr:
        assert self.format.scheme.code
        stored, *flags = arguments(self.format.scheme.code)
        plain, *flagged = self.format.code_tables + self.zero
        if self.format.scheme.grid:
            codes = grid_codes(self.mover, stored, column, plain)
        else:
            codes = self._mapped([self.format.locate(stored, column + j) for j in range(4)], plain)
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
        raise ValueError(f"{self.format.name}: a flag must add a constant to the code or flip its sign")

    def _mapped(self, places: list[Bits], table: NDArray[np.int64]) -> Expr:
        """`table[stored code]` for four columns, in the cheapest way that the table allows."""
        steps = np.diff(table) % 256
        affine, stairs = (steps == 1).all(), np.count_nonzero(steps) <= 2
        searched = not affine and not stairs and len(table) <= self.primitives.table_bytes
        stored = self._stored(
            [p.bits for p in places], not (searched and self.primitives.search_ignores_high_bits)
        )
        if places[0].factor != 1:
            stored = self.let(stored * constant(places[0].factor, "uint8"))
        if affine:
            return stored + constant(int(table[0]), "uint8") if table[0] % 256 else stored
        if stairs:
            codes = constant(int(table[0]), "uint8")
            for edge in map(int, np.flatnonzero(steps)):
                codes = codes + convert("uint8", stored > constant(edge, "uint8")) * constant(
                    int(steps[edge]), "uint8"
                )
            return codes
        return self.primitives.look_up(self.let, table.astype(np.uint8).tobytes(), stored)

    def _stored(self, columns: list[tuple[Bit, ...]], clean: bool) -> Expr:
        """Four columns' stored codes as bytes. A bit that would need a shift per column is tested instead."""
        planes = list(zip(*columns, strict=True))
        scattered = [i for i, plane in enumerate(planes) if len({min(bit) % 8 for bit in plane}) > 1]
        shifted = [[ZERO if i in scattered else bit for i, bit in enumerate(column)] for column in columns]
        stored = view_as("uint8", self.mover.lane(packed(shifted), clean or bool(scattered)))
        for i in scattered:
            stored = tirx.Select(self.mover.test(planes[i]), stored | constant(1 << i, "uint8"), stored)
        return self.let(stored)
