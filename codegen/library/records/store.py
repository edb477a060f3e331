"""The tuning records on this machine, in a folder for each CPU, and the schedules that follow from them."""

import contextlib
import os
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from rowloom.codegen.library.cpu import Cpu, this_cpu
from rowloom.codegen.library.records.record import ATTENTION, MATMUL, Record, Task, encode, read_records
from rowloom.codegen.system.atomic import write_whole
from rowloom.codegen.system.cache import digest
from rowloom.codegen.system.home import data_dir
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import thread_count
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.settings import AttentionTiles, Hardware, MatmulTiles, TileSettings

Tuning = bool | str | os.PathLike[str]  # this machine's records, none at all, or a file of another's


def folder_of(cpu: Cpu) -> Path:
    return data_dir() / "tuning" / digest(cpu.model, cpu.features, cpu.cache_bytes)[:16]


def save(record: Record) -> None:
    folder_of(record.cpu).mkdir(parents=True, exist_ok=True)
    write_whole(folder_of(record.cpu) / record.file_name, encode(record))


def take_in(record: Record) -> None:
    """Save a record from elsewhere. One that it differs from is kept aside."""
    path = folder_of(record.cpu) / record.file_name
    if path.exists() and path.read_bytes() != encode(record):
        _set_aside(path, f"{path.name} gives way to an imported record")
    save(record)


def stored_records(cpu: Cpu) -> list[Record]:
    """A file that cannot serve moves to the folder `set-aside`."""
    records = []
    for path in sorted(folder_of(cpu).glob("*.json")):
        try:
            found = read_records(path)
            if other := next((record.cpu for record in found if record.cpu != cpu), None):
                raise RowloomError(f"{path} is for another CPU, {other.model}")
            records += found
        except FileNotFoundError:  # another process has just set it aside
            continue
        except (RowloomError, OSError) as error:
            _set_aside(path, str(error))
    if not folder_of(cpu).exists() and any(folder_of(cpu).parent.glob("*/*.json")):
        note("The tuning records here are for other CPUs, and are not used; run `codegen tune`.")
        with contextlib.suppress(OSError):
            folder_of(cpu).mkdir()  # so that it is said once
    return records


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
    if len({record.cpu for record in records}) > 1:
        raise RowloomError(f"{tuning} holds records of several CPUs; export one machine's")
    return records[0].cpu, records


def nearest(records: Iterable[Record], target: Target, threads: int | None) -> dict[Task, Record]:
    """For each kernel, the record of a target whose thread count is nearest."""
    wanted = thread_count(threads)
    ordered = sorted(records, key=lambda record: -max(record.threads / wanted, wanted / record.threads))
    return {record.kernel: record for record in ordered if record.target == target.name}


def schedule_from(
    cpu: Cpu | None, records: Sequence[Record], target: Target, formats: Collection[str], threads: int | None
) -> TileSettings:
    settings: dict[Task, Any] = {
        k: record.settings for k, record in nearest(records, target, threads).items()
    }
    attention = settings.get(Task(ATTENTION))
    matmul = {
        (kernel.format, kernel.shape_class): MatmulTiles(**settings[kernel])
        for kernel in sorted(settings, key=str)
        if kernel.kind == MATMUL and kernel.format in formats
    }
    hardware = cpu.hardware if cpu and cpu.runs(target) else Hardware()
    return TileSettings(hardware, AttentionTiles(**attention) if attention else None, matmul)
