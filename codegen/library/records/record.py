"""A tuning record: what it holds, and its JSON."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.machine import PLATFORMS
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import MAX_THREADS
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.settings import SCHEDULE_VERSION, SHAPE_CLASSES
from rowloom.schedules.tiles.space import Space, attention_space, matmul_space

FORMAT_VERSION = 1
MOST_BYTES = 4 << 20  # of a file of records, of which each takes about 1 kB
ATTENTION, MATMUL, THREADS = "attention", "matmul", "threads"


@dataclass(frozen=True)
class ThreadCounts:
    prompt: int
    generation: int


@dataclass(frozen=True)
class Task:
    """What a record tunes. Thread counts go by the format and the columns of a model's costliest matrices."""

    kind: str
    format: str = ""
    shape_class: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.kind, self.format, self.shape_class)))


@dataclass(frozen=True)
class Speed:
    """Of one workload, in G multiply-adds a second."""

    before: float
    after: float


@dataclass(frozen=True, kw_only=True)
class Record:
    format_version: int
    schedule_version: int
    cpu: Cpu
    platform: str
    target: str
    threads: int
    kernel: Task
    settings: dict[str, bool | int]
    searched: tuple[str, ...] = ()  # knobs that need no further search
    speeds: dict[str, Speed] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return f"{self.target} {self.threads}t {self.kernel}.json".replace(" ", "-")


class _Versions(msgspec.Struct):
    format_version: int
    schedule_version: int


def encode(records: Record | Sequence[Record]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(records), indent=1) + b"\n"


def read_records(path: Path) -> list[Record]:
    """One record or a list of them, each checked against the values that its tiles may take."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    try:
        if len(data) > MOST_BYTES:
            raise ValueError(f"it is longer than {MOST_BYTES >> 20} MB")
        items = msgspec.json.decode(data.decode("utf-8-sig"))
        if not items:
            raise ValueError("it is empty")
        return [_checked(item) for item in (items if isinstance(items, list) else [items])]
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RowloomError(f"{path} holds no usable tuning records: {error}") from None


def _checked(item: object) -> Record:
    versions = msgspec.convert(item, _Versions)
    if versions.format_version != FORMAT_VERSION:
        raise ValueError(f"its format has version {versions.format_version}, not {FORMAT_VERSION}")
    if versions.schedule_version != SCHEDULE_VERSION:
        raise ValueError(f"it is for schedule version {versions.schedule_version}, not {SCHEDULE_VERSION}")
    record = msgspec.convert(item, Record)
    if not all(text.isprintable() for text in (record.cpu.model, *record.speeds)):
        raise ValueError("its text has control characters")
    if (
        not all(0 <= size < 1 << 40 for size in record.cpu.cache_bytes)
        or not 1 <= record.threads <= MAX_THREADS
    ):
        raise ValueError("its thread count or a cache size is out of range")
    if not all(speed.before > 0 and speed.after > 0 for speed in record.speeds.values()):
        raise ValueError("a speed is not positive")
    if record.platform not in PLATFORMS:
        raise ValueError(f"there is no platform {record.platform[:40]!r}")
    space = _space(record)
    if odd := space.keys() ^ record.settings.keys():
        raise ValueError(f"the setting {min(odd)[:40]!r} is missing or unknown")
    for name, value in record.settings.items():
        if type(value) is not type(space[name][0]) or value not in space[name]:
            raise ValueError(f"{name} cannot be {value}")
    return record


def _space(record: Record) -> Space:
    kernel, target = record.kernel, TARGETS.get(record.target)
    if not target or not record.cpu.runs(target):
        raise ValueError(f"its CPU runs no target {record.target[:40]!r}")
    if kernel == Task(ATTENTION):
        return attention_space(target)
    shapes = {MATMUL: "|".join(SHAPE_CLASSES), THREADS: "[0-9]{1,10}"}.get(kernel.kind)
    if not shapes or kernel.format not in FORMATS or not re.fullmatch(shapes, kernel.shape_class):
        raise ValueError(f"there is no kernel {str(kernel)[:80]!r}")
    if kernel.kind == THREADS:
        return dict.fromkeys(("prompt", "generation"), range(1, 2 * record.threads + 1))
    return matmul_space(target, FORMATS[kernel.format])
