"""The tuning records on this machine, in a folder for each CPU, and the settings that follow from them."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from rowloom.codegen.library.cpu import Cpu, this_cpu
from rowloom.codegen.library.records.record import (
    ATTENTION,
    MATMUL,
    Record,
    Task,
    encode,
    for_layout,
    read_records,
)
from rowloom.codegen.system.atomic import write_whole
from rowloom.codegen.system.cache import digest
from rowloom.codegen.system.home import data_dir
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.cores import thread_count
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS, Target
from rowloom.schedules.tiles.settings import Hardware, TileSettings

Tuning = bool | str | os.PathLike[str]  # this machine's records, none at all, or a file of another's


class _Origin(msgspec.Struct):
    cpu: Cpu


def folder_of(cpu: Cpu) -> Path:
    """Where a CPU's new records go."""
    return data_dir() / "tuning" / digest(cpu.model, cpu.cache_bytes)[:16]


def _folders_of(cpu: Cpu) -> list[Path]:
    """Its own first. Others are known by their records, since a folder's name has depended on more."""
    own = folder_of(cpu)
    others = {
        path.parent for path in own.parent.glob("*/*.json") if path.parent != own and _is_for(cpu, path)
    }
    return [own, *sorted(others)]


def _is_for(cpu: Cpu, path: Path) -> bool:
    try:
        return not cpu.differences(msgspec.json.decode(path.read_text("utf-8-sig"), type=_Origin).cpu)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError):
        return False


def _path_of(record: Record) -> Path:
    paths = [folder / record.file_name for folder in _folders_of(record.cpu)]
    return next(filter(Path.exists, paths), paths[0])


def save(record: Record) -> None:
    path = _path_of(record)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, encode(record))


def take_in(record: Record) -> None:
    """Save a record from elsewhere. One that it differs from is kept aside."""
    path = _path_of(record)
    if path.exists() and _read_or_set_aside(path, record.cpu) not in ([], [record]):
        _set_aside(path, f"{path.name} gives way to an imported record")
    save(record)


def stored_records(cpu: Cpu) -> list[Record]:
    """A file that cannot serve moves to the folder `set-aside`."""
    folders = _folders_of(cpu)
    by_name = {path.name: path for folder in reversed(folders) for path in folder.glob("*.json")}
    if not any(map(Path.exists, folders)) and any(folders[0].parent.glob("*/*.json")):
        note("The tuning records here are for other CPUs, and are not used; run `codegen tune`.")
        with contextlib.suppress(OSError):
            folders[0].mkdir()  # so that it is said once
    return [record for name in sorted(by_name) for record in _read_or_set_aside(by_name[name], cpu)]


def _read_or_set_aside(path: Path, cpu: Cpu) -> list[Record]:
    try:
        records = read_records(path)
        for record in records:
            if differences := cpu.differences(record.cpu):
                raise RowloomError(f"{path} is for another CPU ({'; '.join(differences)})")
        return records
    except FileNotFoundError:  # another process has just set it aside
        return []
    except (RowloomError, OSError) as error:
        _set_aside(path, str(error))
        return []


def _set_aside(path: Path, reason: str) -> None:
    outcome = "it is not used"
    with contextlib.suppress(OSError):  # a read-only folder
        shelf = path.parents[1] / "set-aside" / f"{path.name}.{digest(path.read_bytes())[:8]}"
        shelf.parent.mkdir(exist_ok=True)
        outcome = f"set aside as {path.replace(shelf)}"
    note(f"{reason}; {outcome}.")


def records_for(tuning: Tuning) -> tuple[Cpu | None, list[Record]]:
    """The CPU to build for, if any in particular, and its records."""
    if isinstance(tuning, bool):
        return (this_cpu(), stored_records(this_cpu())) if tuning else (None, [])
    records = read_records(Path(tuning))
    cpu = records[0].cpu
    if any(cpu.differences(record.cpu) for record in records):
        raise RowloomError(f"{tuning} holds records of several CPUs; export one machine's")
    # The CPU ran its records' targets, even if they have since come to name features that it did not list.
    features = {feature for record in records for feature in TARGETS[record.target].features}
    return replace(cpu, features=tuple(sorted(features.union(cpu.features)))), records


def nearest(records: Iterable[Record], target: Target, threads: int | None) -> dict[Task, Record]:
    """For each task, the record of a target whose thread count is nearest."""
    wanted = thread_count(threads)
    ordered = sorted(records, key=lambda record: -max(record.threads / wanted, wanted / record.threads))
    return {record.task: record for record in ordered if record.target == target.name}


def with_lent_tiles(records: Mapping[Task, Record], formats: Collection[str]) -> dict[Task, Record]:
    """A layout in memory that was never tuned takes the panels of another interleaved form of its weights."""
    in_memory = [tensor_type(name) for name in formats if name and name not in FORMATS]
    lent = [
        for_layout(record, layout.name)
        for task, record in records.items()
        for layout in in_memory
        if task.kind == MATMUL and tensor_type(task.format).base == layout.base
    ]
    return {record.task: record for record in lent if record.settings} | dict(records)


def settings_from(
    cpu: Cpu | None, records: Sequence[Record], target: Target, formats: Collection[str], threads: int | None
) -> TileSettings:
    """A build's settings for one target: the tuned ones, and the hardware that the others follow."""
    chosen = nearest(records, target, threads)
    layouts = [chosen[task].tuned.layout for task in chosen if task.kind == MATMUL and task.format in formats]
    formats = [*formats, *layouts]
    chosen = with_lent_tiles(chosen, formats)
    attention = chosen.get(Task(ATTENTION))
    matmul = {
        (task.format, task.shape_class): chosen[task].tuned
        for task in sorted(chosen, key=str)
        if task.kind == MATMUL and task.format in formats
    }
    hardware = cpu.hardware if cpu and cpu.runs(target) else Hardware()
    return TileSettings(hardware, attention.tuned if attention else None, matmul)
