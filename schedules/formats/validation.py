"""The mistakes that a description can hold, and the shapes that kernels cannot be derived for."""

import re
from collections.abc import Callable
from itertools import product
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np

from rowloom.schedules.formats.description import (
    SHORTEST_RUN,
    SMALL_GRID,
    UNIT,
    Format,
    Scheme,
    Trellis,
    arguments,
)
from rowloom.schedules.formats.notation import FLOAT_BYTES, Bit, Bits, Field, FormatError, Position

GROUP_ROWS = (1, 4, 8, 16)
MOST_COLUMNS = 256
MOST_BYTES_PER_COLUMN = 8  # of a row's block, or of its header
MOST_INTEGER_BITS = 24  # of a scale, so that a float32 holds it
WEIGHT_KINDS = ("f32", "f16", "bf16", "e4m3")
GGUF_GRIDS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


def validate(format: Format) -> None:
    """Raise a `FormatError` that names the format and its first mistake."""
    steps: list[Callable[[Format], None]] = [_check_shape, _check_names, _check_places]
    steps += [_check_grid, _check_code, _check_scales] if _has_code(format) else [_check_float_weight]
    try:
        for step in (*steps, _check_overlaps, _check_rows):
            step(format)
    except FormatError as error:
        raise format.error(str(error)) from None


def _has_code(format: Format) -> bool:
    return getattr(format.scheme, "code", None) is not None


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise FormatError(cause)


def _evaluated(subject: str, function: Callable[[], Any]) -> Any:
    """Formulas are the user's code, which may raise anything."""
    try:
        return function()
    except Exception as error:
        raise FormatError(f"{subject}: {error}") from None


def _check_shape(format: Format) -> None:
    rows, columns = format.rows, format.columns
    _require(re.fullmatch(r"[A-Z][A-Z0-9_]{0,31}", format.name), "a name is up to 32 letters, digits and _")
    _require(isinstance(format.scheme, Scheme), "its second argument must be a Scheme")
    _require(type(rows) is int and rows in GROUP_ROWS, f"a group has 1, 4, 8 or 16 rows, not {rows}")
    _require(
        type(columns) is int and columns in range(UNIT, MOST_COLUMNS + 1, UNIT),
        f"a block's columns are a multiple of {UNIT} up to {MOST_COLUMNS}, not {columns}",
    )
    for part, size in (("block", format.block_bytes), ("header", format.header_bytes)):
        _require(size % rows == 0, f"the {part}'s {size} bytes do not divide among {rows} rows")
        _require(size <= MOST_BYTES_PER_COLUMN * rows * columns, f"a {part} of {size} bytes is too large")
    run = format.scheme.coarsest_run
    _require(run in (0, 32, 64, 128, 256), f"coarsest_run is 0, 32, 64, 128 or 256, not {run}")


def _check_names(format: Format) -> None:
    scheme = format.scheme
    for name, formula in {"code": scheme.code, "bias": scheme.bias}.items():
        _require(isinstance(formula, FunctionType | None), f"its Scheme's {name} must be a lambda")
    _require(isinstance(scheme.scale, FunctionType), "its Scheme's scale must be a lambda")
    _require(scheme.code or not (scheme.bias or scheme.grid), "a Scheme with a bias or a grid needs a code")
    needed = (*scheme.code_quantities, *scheme.scale_quantities)
    for name in needed:
        _require(name in format.places, f"its Scheme takes {name}, which has no place; add {name}=lambda ...")
        _require(needed.count(name) == 1, f"{name} cannot be part of both the code and the scale")
    for name, formula in format.places.items():
        _require(name in needed, f"{name} has a place, but its Scheme does not take it")
        _require(isinstance(formula, FunctionType), f"the place of {name} must be a lambda")
        for argument in arguments(formula):
            known = argument in format.fields or argument in Position.__annotations__
            _require(known, f"the place of {name} takes {argument}, which is no field and no position")


def _check_places(format: Format) -> None:
    for name, row, column in product(format.places, range(format.rows), range(format.columns)):
        subject = f"{name} of {_weight(format, row, column)}"
        place = _evaluated(subject, lambda: format.locate(name, column, row))  # noqa: B023
        _require(isinstance(place, Bits), f"{subject} is a {type(place).__name__}, not stored bits")
        first = format.locate(name, 0)
        _require(any(place.bits), f"{subject} has no stored bit")
        same = (len(place.bits), place.kind, place.table) == (len(first.bits), first.kind, first.table)
        _require(same, f"{subject} differs in its width or its kind from that of column 0")
        sides = {stored < 0 for bit in (*place.bits, *first.bits) for stored in bit}
        _require(len(sides) == 1, f"{name} lies partly in the header and partly in the block")
        if place.is_float:
            width = 8 * FLOAT_BYTES[place.kind]
            _require(len(place.bits) == width, f"{name} has {len(place.bits)} bits; {place.kind} has {width}")
        else:
            _require(re.fullmatch(r"[ui](8|16|32)", place.kind), f"{name} has the unknown kind {place.kind}")


def _weight(format: Format, row: int, column: int) -> str:
    return f"row {row}, column {column}" if format.rows > 1 else f"column {column}"


def _all_places(format: Format, name: str) -> list[Bits]:
    return [format.locate(name, column) for column in range(format.columns)]


def _require_runs(format: Format, name: str, run: int, rule: str) -> None:
    places = _all_places(format, name)
    for column, place in enumerate(places):
        first = column - column % run
        _require(place == places[first], f"{name} differs between columns {first} and {column}; {rule}")


def _check_float_weight(format: Format) -> None:
    place = format.locate("v", 0)
    _require(format.columns == UNIT, f"a block of floats has {UNIT} columns, not {format.columns}")
    _require(place.kind in WEIGHT_KINDS, f"without a code, v must be one of {', '.join(WEIGHT_KINDS)}")
    _require(min(min(bit, default=0) for bit in place.bits) >= 0, "v lies in the header")


def _check_grid(format: Format) -> None:
    scheme = format.scheme
    _require(
        len(scheme.code_quantities) in (1, 2), "the code's formula takes a stored code and perhaps a flag"
    )
    if scheme.grid is None:
        return
    name = scheme.code_quantities[0]
    width = len(format.locate(name, 0).bits)
    if isinstance(scheme.grid, Trellis):
        _require(scheme.grid.width in (4, 8, 16, 32), "a trellis is 4, 8, 16 or 32 columns wide")
        _require(0 <= scheme.grid.multiplier < 1 << 32, "a trellis's multiplier has 32 bits")
        _require(width <= 24 and 0 <= scheme.grid.offset < 1 << 24, "a trellis's seed has at most 24 bits")
    else:
        if isinstance(scheme.grid, str):
            _require(scheme.grid in GGUF_GRIDS, f"a named grid is one of {', '.join(GGUF_GRIDS)}")
        else:
            rows = _evaluated("its grid", lambda: np.array(scheme.grid))
            _require(rows.ndim == 2 and rows.dtype.kind in "iu", "a grid is rows of integers")
            _require(rows.shape[1] in (2, 4, 8), f"a grid is 2, 4 or 8 columns wide, not {rows.shape[1]}")
            _require(
                rows.size <= SMALL_GRID, f"a grid of {rows.size} values is over the limit of {SMALL_GRID}"
            )
        height = len(scheme.grid_rows)
        _require(height == 1 << width, f"{name} has {width} bits, and its grid has {height} rows")
    _require_runs(format, name, scheme.grid_width, f"a grid's row serves {scheme.grid_width} columns")


def _check_code(format: Format) -> None:
    stored, *flags = format.scheme.code_quantities
    for name in (stored, *flags):
        places, is_direct = _all_places(format, name), name == stored and not format.scheme.grid
        _require(not places[0].is_float and not places[0].table, f"{name} must be plain integer bits")
        _require(is_direct or not places[0].is_signed, f"{name} cannot be signed")
        for place in places:
            _require(all(place.bits), f"{name} has a gap among its bits; check the powers of two in its sum")
            may_multiply = is_direct and len(place.bits) == 8
            _require(place.factor == 1 or may_multiply, "times() is for a code that is a whole byte")
        _require(min(places[0].bits[0]) >= 0, f"{name} lies in the header")
        width = len(places[0].bits)
        _require(name == stored or width == 1, f"the flag {name} has {width} bits, not one")
        _require(not is_direct or width <= 8, f"the code {name} has {width} bits, and at most 8 fit")
    codes = _evaluated("the code's formula, given an array of all stored codes", lambda: format.code_tables)
    _require(codes.ndim == 2 and codes.dtype.kind == "i", "the code's formula must give integers")
    low, high = codes.min(), codes.max()
    _require(
        low >= -128 and high <= 127, f"its codes run from {low} to {high}, which does not fit a signed byte"
    )
    _require(low < high, f"every code is {low}")


class _Scale:
    """Stands in for a quantity of a scale or a bias, and allows what vectors of floats do."""

    def _with(self, other: object) -> "_Scale":
        return self if isinstance(other, _Scale | Real) else NotImplemented

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _with

    def __neg__(self) -> "_Scale":
        return self

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


def _check_scales(format: Format) -> None:
    for role, formula in {"scale": format.scheme.scale, "bias": format.scheme.bias}.items():
        try:
            value = formula(*(_Scale() for _ in arguments(formula))) if formula else 0
        except Exception:
            value = None
        _require(
            isinstance(value, _Scale | int | float),
            f"the {role}'s formula may only use + - * / and numbers; for a table, put look_up() in a place",
        )
    for name in format.scheme.scale_quantities:
        place = format.locate(name, 0)
        _require_runs(format, name, SHORTEST_RUN, f"a scale or a bias serves runs of {SHORTEST_RUN} columns")
        _require(all(each.factor == 1 for each in _all_places(format, name)), "times() is for codes only")
        width = len(place.bits)
        _require(place.is_float or width <= MOST_INTEGER_BITS, f"{name} is an integer of {width} bits")
        if place.table:
            _require(len(place.table) == 1 << width <= 256, f"the table of {name} needs {1 << width} entries")
            _require(set(place.table) <= set(range(-128, 128)), f"the table of {name} must hold signed bytes")


def _check_overlaps(format: Format) -> None:
    """A bit may serve several columns only as the same part of the same scale, flag or grid row."""
    owners: dict[tuple[Bit, int], tuple[object, str]] = {}
    for name, row, column in product(format.places, range(format.rows), range(format.columns)):
        place = format.locate(name, column, row)
        served = column // format.scheme.grid_width if name == format.scheme.code_quantities[0] else None
        # The highest bits of grid rows may be common to several of them.
        shared_from = 8 if format.scheme.grid and served is not None else len(place.bits)
        subject = f"{name} of {_weight(format, row, column)}"
        for position, bit in enumerate(place.bits):
            owner = (name, row, position, served if position < shared_from else None)
            first_owner, first = owners.setdefault((bit, place.factor), (owner, subject))
            if bit and first_owner != owner:
                raise FormatError(f"{subject} and {first} overlap in {_named_bit(format, min(bit))}")


def _check_rows(format: Format) -> None:
    """The decoder loads a field for all rows at once."""
    steps: dict[Field, int] = {}
    for name, row, column in product(format.places, range(1, format.rows), range(format.columns)):
        for first, later in zip(*(format.locate(name, column, r).bits for r in (0, row)), strict=True):
            _require(len(first) == len(later), f"{name} is made up otherwise in row {row} than in row 0")
            for here, there in zip(sorted(first), sorted(later), strict=True):
                field = _field_of(format, here)
                step = steps.setdefault(field, (there - here) // (8 * row))
                _require(
                    step > 0 and there == here + 8 * row * step and there // 8 in field.offsets,
                    f"each row's bits of {field.name} must lie the same number of whole bytes after the last "
                    f"row's, and {name} of {_weight(format, row, column)} does not",
                )


def _field_of(format: Format, stored: int) -> Field:
    return next(field for field in format.fields.values() if stored // 8 in field.offsets)


def _named_bit(format: Format, stored: int) -> str:
    field = _field_of(format, stored)
    index, bit = divmod(stored - 8 * field.offset, 8 * field.size // field.count)
    return f"bit {bit} of {field.name}[{index}]"
