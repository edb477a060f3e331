"""What a format states, and the facts that follow from the statement."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats.notation import Bits, Field, Position

UNIT = 32  # columns that kernels decode at a time

Formula = Callable[..., Any]


def arguments(formula: Formula) -> tuple[str, ...]:
    return formula.__code__.co_varnames[: formula.__code__.co_argcount]


@dataclass(frozen=True)
class Scheme:
    """A weight is `scale * code + bias`. Each formula takes the quantities that its arguments name.

    `code` fits a signed byte. It takes the stored code and perhaps a one-bit flag, which adds a constant
    or flips the sign. With a grid, the stored code picks a grid row and `code` is given that row's value.
    Without `code`, the one quantity `v` is the weight itself.
    """

    code: Formula | None = None
    scale: Formula = lambda d: d
    bias: Formula | None = None
    grid: str | None = None  # a class of gguf.quants
    # Columns that may share one 8-bit scale in products with many tokens, within the accuracy rule.
    coarsest_run: int = UNIT

    @cached_property
    def grid_rows(self) -> NDArray[np.int64]:
        import gguf.quants

        owner = getattr(gguf.quants, str(self.grid))
        owner.init_grid()
        return np.asarray(owner.grid[0, 0], np.int64)


class Format:
    """A block's fields, in storage order, and a formula for the place of each quantity of its scheme.

    A formula's arguments name fields and members of `Position`. `fields` reads like
    "D f32[4]; S u8[32], Q u8[512]", where what precedes a semicolon is the header of a group of rows.
    """

    def __init__(
        self, name: str, scheme: Scheme, fields: str, rows: int = 1, columns: int = UNIT, /, **places: Formula
    ) -> None:
        self.name, self.scheme, self.rows, self.columns, self.places = name, scheme, rows, columns, places
        header, _, block = fields.rpartition(";")
        self.header_bytes = sum(field.size for field in _parse(header, 0))
        self.block_bytes = sum(field.size for field in _parse(block, 0))
        self.fields = {f.name: f for f in (*_parse(header, -self.header_bytes), *_parse(block, 0))}
        self._located: dict[tuple[str, int, int], Bits] = {}

    def like(self, *quantities: str) -> dict[str, Formula]:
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
        names = [
            n for formula in (self.scheme.scale, self.scheme.bias) if formula for n in arguments(formula)
        ]
        return UNIT if all(self.locate(n, 0) == self.locate(n, UNIT - 1) for n in names) else UNIT // 2

    @cached_property
    def code_tables(self) -> NDArray[np.int64]:
        """The code for each [flag, stored code]. With a grid, for each [flag, level of the grid]."""
        assert self.scheme.code
        stored, *flag = arguments(self.scheme.code)
        if self.scheme.grid:
            values = np.unique(self.scheme.grid_rows)
        else:
            place = self.locate(stored, 0)
            values = np.arange(1 << len(place.bits)).astype(np.int8 if place.kind == "i8" else np.uint8)
        values = values.astype(np.int64)
        return np.array([self.scheme.code(values, *[state] * len(flag)) for state in range(1 + len(flag))])

    @cached_property
    def code_range(self) -> tuple[int, int]:
        return min(int(self.code_tables.min()), 0), int(self.code_tables.max())

    def __repr__(self) -> str:
        return self.name


def _parse(fields: str, offset: int) -> Iterator[Field]:
    for name, kind, count in re.findall(r"(\w+) (\w+)\[(\d+)\]", fields):
        field = Field(name, kind, int(count), offset)
        offset += field.size
        yield field
