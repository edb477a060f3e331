"""Formats from outside the package: those of a `--define` file, and `Format` objects given to `build`."""

import pickle
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import (
    MEMORY_ID_OFFSETS,
    STORED_TYPES,
    TensorType,
    add_type,
    remove_type,
)
from rowloom.schedules.formats import FORMATS, Format, FormatError

USER_TYPE_IDS = range(400, 1 << 20)  # llama.cpp and ik_llama.cpp take theirs from below
BUILT_IN = dict(FORMATS)


@dataclass(frozen=True)
class UserFormat:
    """A format that has been validated. It can be sent to a child process, and its repr keys the cache."""

    type: TensorType
    settings: str  # what changes its kernels, but not the meaning of its bytes
    pickled: bytes = field(repr=False, compare=False)

    def install(self) -> None:
        """Make the format known by its name and id, in place of any earlier user's format with either."""
        for name, other in list(_installed.items()):
            if other != self and (name == self.type.name or other.type.id == self.type.id):
                forget_format(name)
        if self.type.name not in _installed:
            _installed[self.type.name], FORMATS[self.type.name] = self, pickle.loads(self.pickled)
        add_type(self.type)


_installed: dict[str, UserFormat] = {}


def forget_format(name: str) -> None:
    if name in _installed:
        del FORMATS[name]
        remove_type(_installed.pop(name).type)


def user_formats(names: Iterable[object]) -> tuple[UserFormat, ...]:
    """Those among some formats, and layouts of formats, that are not the package's own."""
    layouts = {name for name in names if isinstance(name, str)}
    return tuple(
        format
        for name, format in sorted(_installed.items())
        if not layouts.isdisjoint([name, *(f"{name}_W{rows}" for rows in MEMORY_ID_OFFSETS)])
    )


def define(formats: Iterable[Format]) -> list[str]:
    """Validate some formats, and add them to those of this process. Returns their names."""
    taken, accepted = list(STORED_TYPES), []
    for format in dict.fromkeys(formats):
        if BUILT_IN.get(format.name) is not format:
            accepted.append(_accepted(format, taken))
            taken.append(accepted[-1].type)
    for each in accepted:
        each.install()
    return [each.type.name for each in accepted]


def define_files(paths: Iterable[Path]) -> list[str]:
    """Run Python files, and define the formats at their top level."""
    return define(
        [format for path in dict.fromkeys(map(Path.resolve, paths)) for format in _formats_of(path)]
    )


def _formats_of(path: Path) -> list[Format]:
    source, scope = path.read_bytes(), dict[str, Any](__name__="rowloom_formats", __file__=str(path))
    try:
        exec(compile(source, path, "exec"), scope)
    except SyntaxError as error:
        raise RowloomError(f"{path}, line {error.lineno or 1}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        line = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        cause = str(error) if isinstance(error, FormatError) else f"{type(error).__name__}: {error}"
        raise RowloomError(f"{path}, line {line[-1] if line else 1}: {cause}") from None
    found = [item for item in scope.values() if isinstance(item, Format) and item not in BUILT_IN.values()]
    if not found:
        raise RowloomError(f"{path} defines no format; assign one at its top level, as NAME = Format(...)")
    return found


def _accepted(format: Format, taken: list[TensorType]) -> UserFormat:
    from rowloom.schedules.formats.fingerprint import fingerprint
    from rowloom.schedules.formats.validation import validate

    try:
        validate(format)
        type_id, pickled = _free_id(format, taken), _pickled(format)
    except FormatError as error:
        raise RowloomError(str(error)) from None
    kind = TensorType(
        format.name,
        type_id,
        file_type=type_id,
        block_columns=format.columns,
        block_bytes=format.block_bytes // format.rows,
        header_bytes=format.header_bytes // format.rows,
        interleave=format.rows,
        definition=fingerprint(format),
    )
    fields = [(each.name, each.kind, each.count) for each in format.fields.values()]
    return UserFormat(kind, repr((format.scheme.coarsest_run, fields, list(format.places))), pickled)


def _pickled(format: Format) -> bytes:
    """With the code of its formulas, as a child process need not be able to import their modules."""
    import cloudpickle

    formulas = [format.scheme.code, format.scheme.scale, format.scheme.bias, *format.places.values()]
    names = {formula.__module__ for formula in formulas if formula} & sys.modules.keys()
    modules = [sys.modules[name] for name in names if not name.startswith("rowloom.")]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        return bytes(cloudpickle.dumps(format))
    except (pickle.PicklingError, TypeError) as error:
        raise format.error(f"a formula uses what cannot be sent to the compiler: {error}") from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _free_id(format: Format, taken: list[TensorType]) -> int:
    """Its name and id must differ from those of other types, and of their layouts in memory."""
    type_id, way_out = format.type_id, "choose another type_id, such as one from 500 to 999"
    if format.name.endswith(tuple(f"_W{rows}" for rows in MEMORY_ID_OFFSETS)):
        raise format.error("names with this ending are for layouts in memory; choose another")
    if any(kind.name == format.name for kind in taken):
        raise format.error("the name is in use; choose another")
    if type(type_id) is not int:
        raise format.error("it needs a number for files to know it by, such as type_id=500")
    for kind in taken:
        if abs(kind.id - type_id) in (0, *MEMORY_ID_OFFSETS.values()):
            owner = kind.name if kind.id == type_id else f"a layout of {kind.name}"
            raise format.error(f"the type id {type_id} is in use by {owner}; {way_out}")
    if type_id not in USER_TYPE_IDS:
        first, last = USER_TYPE_IDS[0], USER_TYPE_IDS[-1]
        raise format.error(f"the type id {type_id} is outside {first} to {last}; {way_out}")
    return type_id
