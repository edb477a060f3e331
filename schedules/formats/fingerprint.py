"""A digest of what a format's bytes mean. Files keep it, so what goes into it must never change."""

import hashlib
import json
import math
from itertools import product

from rowloom.schedules.formats.description import Format, Formula, Trellis, arguments


def fingerprint(format: Format) -> str:
    """Comments, the names of fields and the way a formula is spelled do not count."""
    scheme, names = format.scheme, sorted(format.places)
    grid: object = None
    if isinstance(scheme.grid, Trellis):
        grid = [scheme.grid.width, scheme.grid.multiplier, scheme.grid.offset]
    elif scheme.grid:
        grid = scheme.grid_rows.tolist()
    meaning = {
        "sizes": [format.rows, format.columns, format.header_bytes, format.block_bytes],
        "places": {name: _places(format, name) for name in names},
        "grid": grid,
        "codes": [scheme.code_quantities, format.code_tables.tolist()] if scheme.code else None,
        "scale": _samples(scheme.scale, names) if scheme.code else None,
        "bias": _samples(scheme.bias, names) if scheme.bias else None,
    }
    return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]


def _places(format: Format, name: str) -> list[object]:
    places = [format.locate(name, k, r) for r, k in product(range(format.rows), range(format.columns))]
    first = places[0]
    reading = [first.kind if first.is_float else first.is_signed, list(map(int, first.table))]
    return [reading, *([place.factor, *map(sorted, place.bits)] for place in places)]


def _samples(formula: Formula, names: list[str]) -> list[str]:
    """A formula is a rational function, which its values at a few irrational points tell from any other."""
    points = [{name: math.log(start + 7 * i) for i, name in enumerate(names)} for start in (3, 5, 11)]
    return [f"{formula(*(point[name] for name in arguments(formula))):.9e}" for point in points]
