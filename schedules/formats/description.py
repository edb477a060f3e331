"""What a format states, and the facts that follow from the statement."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats.notation import ELEMENT_BYTES, Bits, Field, FormatError, Position

UNIT = 32  # columns that kernels decode at a time
SHORTEST_RUN = UNIT // 2  # columns that must share a scale and a bias
SMALL_GRID = 256  # values in a grid that a byte can index

Formula = Callable[..., Any]


def arguments(formula: Formula) -> tuple[str, ...]:
    return formula.__code__.co_varnames[: formula.__code__.co_argcount]


@dataclass(frozen=True)
class Trellis:
    """A grid whose rows are computed.

    Row g begins with the 32-bit state `g + offset`. For each of its `width` columns, the state is multiplied
    by `multiplier`, and the level is the sum of the low six bits of the state's four bytes, less 126.
    """

    width: int
    multiplier: int = 0xCBAC1FED
    offset: int = 4096

    MIDDLE = 126

    def factor(self, column: int) -> int:
        """What takes a row's first state to that of one of its columns."""
        return pow(self.multiplier, column % self.width + 1, 1 << 32)


@dataclass(frozen=True)
class Scheme:
    """A weight is `scale * code + bias`. Each formula takes the quantities that its arguments name.

    `code` fits a signed byte. It takes the stored code and perhaps a one-bit flag. With a grid, the stored
    code picks a row of levels for several columns, and `code` is given the column's level.
    Without `code`, the one quantity `v` is the weight itself.
    """

    code: Formula | None = None
    scale: Formula = lambda d: d
    bias: Formula | None = None
    grid: str | tuple[tuple[int, ...], ...] | Trellis | None = None  # a string names a class of gguf.quants
    # Columns that may share one 8-bit scale in products with many tokens, within the accuracy rule.
    # With 0, such products keep the weights exact, and the activations as fine as for a single token.
    coarsest_run: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.grid, str | Trellis | None):  # lists and arrays cannot be hashed
            object.__setattr__(self, "grid", tuple(map(tuple, self.grid)))

    @cached_property
    def grid_rows(self) -> NDArray[np.int64]:
        if not isinstance(self.grid, str):
            return np.array(self.grid, np.int64)
        import gguf.quants

        owner = getattr(gguf.quants, self.grid)
        owner.init_grid()
        return np.asarray(owner.grid[0, 0], np.int64)

    @property
    def grid_width(self) -> int:
        """Columns that one stored code serves."""
        if isinstance(self.grid, Trellis):
            return self.grid.width
        return self.grid_rows.shape[1] if self.grid else 1

    @property
    def grid_levels(self) -> NDArray[np.int64]:
        """The values that occur in the grid, in ascending order."""
        if isinstance(self.grid, Trellis):
            return np.arange(-Trellis.MIDDLE, Trellis.MIDDLE + 1)
        return np.unique(self.grid_rows)

    @property
    def code_quantities(self) -> tuple[str, ...]:
        """The stored code and perhaps its flag, or the weight itself."""
        return arguments(self.code) if self.code else ("v",)

    @property
    def scale_quantities(self) -> tuple[str, ...]:
        """Those of the scale and of the bias."""
        formulas = filter(None, (self.scale, self.bias)) if self.code else ()
        return tuple(dict.fromkeys(name for formula in formulas for name in arguments(formula)))


class Format:
    """A block's fields, in storage order, and a formula for the place of each quantity of its scheme.

    A formula's arguments name fields and members of `Position`. `fields` reads like
    "D f32[4]; S u8[32], Q u8[512]", where what precedes a semicolon is the header of a group of rows.
    `type_id` is for formats from outside the package: the number that GGUF files and the C API know it by.
    """

    type_id: int | None = None

    def __init__(
        self,
        name: str,
        scheme: Scheme,
        fields: str,
        rows: int = 1,
        columns: int = UNIT,
        *,
        type_id: int | None = None,
        **places: Formula,
    ) -> None:
        self.name, self.type_id = str(name).upper(), type_id
        self.scheme, self.rows, self.columns = scheme, rows, columns
        self.places: dict[str, Any] = places
        header, _, block = fields.rpartition(";")
        self.header_bytes = sum(field.size for field in self._parse(header, 0))
        self.block_bytes = sum(field.size for field in self._parse(block, 0))
        self.fields: dict[str, Field] = {}
        for field in (*self._parse(header, -self.header_bytes), *self._parse(block, 0)):
            if field.name in self.fields or field.name in Position.__annotations__:
                raise self.error(f"{field.name} already names a field or a position; rename the field")
            self.fields[field.name] = field
        self._located: dict[tuple[str, int, int], Bits] = {}

    def like(self, *quantities: str) -> dict[str, Any]:
        """The places of some quantities, for a format that keeps them in the same way."""
        return {name: self.places[name] for name in quantities}

    def locate(self, quantity: str, column: int, row: int = 0) -> Bits:
        """Where a quantity of the weight at (row, column) of a block is stored."""
        key = (quantity, column, row)
        if key not in self._located:
            at, formula = Position.of(row, column), self.places[quantity]
            names = arguments(formula)
            self._located[key] = formula(
                *(replace(self.fields[n], at=at) if n in self.fields else getattr(at, n) for n in names)
            )
        return self._located[key]

    @cached_property
    def scale_run(self) -> int:
        """Columns of a unit that share their scale and bias."""
        whole_units = all(
            self.locate(name, first) == self.locate(name, first + SHORTEST_RUN)
            for name in self.scheme.scale_quantities
            for first in range(0, self.columns, UNIT)
        )
        return UNIT if whole_units else SHORTEST_RUN

    @cached_property
    def code_tables(self) -> NDArray[np.int64]:
        """The code for each [flag, stored code]. With a grid, for each [flag, level of the grid]."""
        assert self.scheme.code
        stored, *flag = self.scheme.code_quantities
        if self.scheme.grid:
            values = self.scheme.grid_levels
        else:
            place = self.locate(stored, 0)
            values = np.arange(1 << len(place.bits))
            if place.is_signed:
                values[len(values) // 2 :] -= len(values)
        return np.array([self.scheme.code(values, *[state] * len(flag)) for state in range(1 + len(flag))])

    @cached_property
    def code_range(self) -> tuple[int, int]:
        return min(int(self.code_tables.min()), 0), int(self.code_tables.max())

    def error(self, cause: str) -> FormatError:
        return FormatError(f"format {self.name}: {cause}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_located": {}}

    def __repr__(self) -> str:
        return self.name

    def _parse(self, fields: str, offset: int) -> Iterator[Field]:
        for text in filter(None, map(str.strip, fields.split(","))):
            parts = re.fullmatch(r"(\w+)\s+(\w+)\s*\[([1-9]\d*)\]", text)
            if not parts or parts[2] not in ELEMENT_BYTES:
                raise self.error(f"{text!r} is no field such as 'Q u8[16]', of {', '.join(ELEMENT_BYTES)}")
            field = Field(parts[1], parts[2], int(parts[3]), offset)
            offset += field.size
            yield field
