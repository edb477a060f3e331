"""Every format by its name."""

import re
from functools import cache

from rowloom.schedules.formats import grids, k_quants, plain, tables, trellis
from rowloom.schedules.formats.description import Format
from rowloom.schedules.formats.memory_layout import MemoryLayout


class _Formats(dict[str, Format]):
    """The formats of files. Indexing also finds their layouts in memory, by names such as Q4_K_W16."""

    def __missing__(self, name: str) -> Format:
        found = re.fullmatch(r"(.+)_W(8|16)", name)
        if not found or found[1] not in self:
            raise KeyError(name)
        base = self[found[1]]
        # An interleaved twin has the same quantities, and may code its signs in a cheaper way.
        source = next((other for other in self.values() if _is_twin(other, base)), base)
        return _memory_layout(name, source, int(found[2]))


def _is_twin(format: Format, base: Format) -> bool:
    sizes = base.columns, base.header_bytes * format.rows, base.block_bytes * format.rows
    same_sizes = (format.columns, format.header_bytes, format.block_bytes) == sizes
    return format.name == f"{base.name}_R{format.rows}" and format.scheme is base.scheme and same_sizes


_memory_layout = cache(MemoryLayout)

# The package's own. Those that a user defines join them while the process runs.
FORMATS: dict[str, Format] = _Formats(
    (item.name, item)
    for family in (plain, k_quants, tables, grids, trellis)
    for item in vars(family).values()
    if isinstance(item, Format)
)
