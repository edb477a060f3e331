"""Which layouts of its formats a library holds, and which of them a matrix is repacked to."""

from collections.abc import Iterable
from itertools import permutations

from rowloom.codegen.library.user_formats import define
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import (
    INTERLEAVED_FORM,
    MEMORY_ID_OFFSETS,
    TensorType,
    memory_type,
    tensor_type,
)
from rowloom.schedules.formats import FORMATS, Format
from rowloom.schedules.formats.memory_layout import has_memory_layout
from rowloom.schedules.targets import Target

FormatChoice = str | Format | Iterable[str | Format] | None  # a string may name several, with commas


def find_formats(formats: FormatChoice) -> list[str]:
    """The names of these formats of files, with their interleaved twins. None is all.

    A `Format` from outside the package is defined for this process on the way.
    """
    if formats is None:
        return list(FORMATS)
    if isinstance(formats, str | Format):
        formats = formats.split(",") if isinstance(formats, str) else [formats]
    given = list(formats)
    define(item for item in given if isinstance(item, Format))
    kinds = [tensor_type(item.name if isinstance(item, Format) else item.strip()) for item in given]
    wanted = {kind.name if kind.name in FORMATS else kind.family for kind in kinds}
    if unsupported := wanted - FORMATS.keys():
        raise RowloomError(f"there are no kernels for {min(unsupported)}; `codegen info` lists the formats")
    wanted |= {INTERLEAVED_FORM[name].name for name in wanted & INTERLEAVED_FORM.keys()}
    in_memory = {kind.name for kind in kinds if kind.name not in FORMATS}
    return [*(name for name in FORMATS if name in wanted), *sorted(in_memory)]


def possible_layouts(name: str) -> list[str]:
    """Those that tuning may choose for a stored format: itself, its twin, and the layouts in memory."""
    if name not in FORMATS:
        return []
    twins = [INTERLEAVED_FORM[name].name] if name in INTERLEAVED_FORM else []
    rows = MEMORY_ID_OFFSETS if has_memory_layout(FORMATS[name]) else ()
    return [*(memory_type(tensor_type(name), count).name for count in rows), *twins, name]


def faster_layouts(target: Target, name: str, chosen: str = "") -> list[TensorType]:
    """The layouts that a format is worth copying to, the fastest first. Tuning may have `chosen` that one."""
    kind, format = tensor_type(name), FORMATS[name]
    twins = [INTERLEAVED_FORM[name]] if name in INTERLEAVED_FORM else []
    if chosen == name or name not in FORMATS:
        return []
    if chosen:
        return [tensor_type(chosen), *(twin for twin in twins if twin.name != chosen)]
    if any(twin.interleave >= 16 for twin in twins) or not has_memory_layout(format):
        return twins
    # Interleaved bytes and floats are as fast as memory already, and so are nibbles in whole vectors.
    narrow = format.block_bytes < format.rows * format.columns
    if kind.interleave > 1 and (not narrow or kind.interleave >= target.memory_rows):
        return []
    return [memory_type(kind, target.memory_rows), *twins]


def layout_for(target: Target, name: str, rows: int, cols: int, chosen: str = "") -> str:
    """What `rowloom_fastest_layout` answers."""
    return next((kind.name for kind in faster_layouts(target, name, chosen) if kind.holds(rows, cols)), name)


def with_layouts(target: Target, formats: list[str]) -> list[str]:
    """The formats, and after them the layouts that they are repacked to."""
    layouts = [kind.name for name in formats for kind in faster_layouts(target, name)]
    return list(dict.fromkeys([*formats, *layouts]))


def repackings(layouts: list[str]) -> list[tuple[str, str]]:
    """Each way from one of these layouts to another of the same weights."""
    family = {name: tensor_type(name).family for name in layouts}
    return [
        (source, result) for source, result in permutations(layouts, 2) if family[source] == family[result]
    ]
