"""Weight formats as data. Nothing here needs TVM."""

from rowloom.schedules.formats import grids, k_quants, plain, tables, wide
from rowloom.schedules.formats.description import UNIT, Format

FORMATS: dict[str, Format] = {
    item.name: item
    for family in (plain, k_quants, tables, grids, wide)
    for item in vars(family).values()
    if isinstance(item, Format)
}

__all__ = ["FORMATS", "UNIT", "Format"]
