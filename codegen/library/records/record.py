"""A tuning record: what it holds, and its JSON."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.layouts import possible_layouts
from rowloom.codegen.library.machine import PLATFORMS
from rowloom.codegen.library.records.migrations import FORMAT_VERSION, check_settings, migrate
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.cores import MAX_THREADS
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.settings import SHAPE_CLASSES, default_attention_tiles, default_matmul_tiles
from rowloom.schedules.tiles.space import attention_space, matmul_space

MOST_BYTES = 4 << 20  # of a file of records, of which each takes about 1 kB
Value = bool | int | str
Space = Mapping[str, Sequence[Value]]
ATTENTION, MATMUL, THREADS = "attention", "matmul", "threads"
PANEL_SETTINGS = (
    *("requantized", "winograd_steps", "tile_tokens", "tile_vectors"),
    *("unroll", "panel_columns", "token_block"),
)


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

    @property
    def in_base_format(self) -> "Task":
        return replace(self, format=self.format and tensor_type(self.format).family)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.kind, self.format, self.shape_class)))


@dataclass(frozen=True)
class SpeedChange:
    """Of one workload, in G multiply-adds a second."""

    before: float
    after: float


@dataclass(frozen=True, kw_only=True)
class Record:
    format_version: int = FORMAT_VERSION
    cpu: Cpu
    platform: str
    target: str
    threads: int
    task: Task
    settings: dict[str, Value]  # any that it lacks has its default
    searched: tuple[str, ...] = ()  # knobs that need no further search
    speeds: dict[str, SpeedChange] = field(default_factory=dict)

    @property
    def file_name(self) -> str:
        return f"{self.target} {self.threads}t {self.task}.json".replace(" ", "-")

    @property
    def defaults(self) -> Any:
        """The task's settings on this CPU before any tuning: its tiles, or `ThreadCounts`."""
        target = TARGETS[self.target]
        if self.task.kind == MATMUL:
            return default_matmul_tiles(target, FORMATS[self.task.format], self.cpu.hardware)
        if self.task.kind == ATTENTION:
            return default_attention_tiles(target)
        return ThreadCounts(self.threads, self.threads)

    @property
    def tuned(self) -> Any:
        """The defaults, with this record's settings in their places."""
        return replace(self.defaults, **self.settings)

    def with_tuned(self, tuned: Any) -> "Record":
        """It names only what differs from the defaults, so that the rest follows when those improve."""
        return replace(self, settings=replace(self, settings=asdict(tuned)).changes)

    @property
    def changes(self) -> dict[str, Value]:
        defaults = asdict(self.defaults)
        return {name: value for name, value in self.settings.items() if value != defaults[name]}


def for_layout(record: Record, layout: str) -> Record:
    """A matmul record with its settings for panels, which suit any layout of the same weights."""
    settings = {name: value for name, value in record.settings.items() if name in PANEL_SETTINGS}
    moved = replace(
        record, task=replace(record.task, format=layout), settings=settings, searched=(), speeds={}
    )
    return _within(moved, _space(moved))


class _AnyVersion(msgspec.Struct):
    """What records of all versions have."""

    format_version: int
    settings: dict[str, Value]
    searched: list[str] = []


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


def _checked(item: Any) -> Record:
    common = msgspec.convert(item, _AnyVersion)
    item = item | msgspec.structs.asdict(common)
    migrate(item)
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
    if common.format_version < FORMAT_VERSION:
        record = _within(record, space)
    check_settings(record.settings, space)
    return record


def _within(record: Record, space: Space) -> Record:
    """Without the settings that the space does not allow."""
    outdated = {name for name, value in record.settings.items() if value not in space.get(name, ())}
    settings = {name: value for name, value in record.settings.items() if name not in outdated}
    searched = tuple(name for name in record.searched if name not in outdated)
    return replace(record, settings=settings, searched=searched)


def _has_kernels(name: str) -> bool:
    """Indexing also finds the layouts in memory."""
    try:
        return FORMATS[name].name == tensor_type(name).name
    except (KeyError, RowloomError):
        return False


def _space(record: Record) -> Space:
    task, target = record.task, TARGETS.get(record.target)
    if not target or target.architecture not in (None, PLATFORMS[record.platform].architecture):
        raise ValueError(f"{record.platform} has no target {record.target[:40]!r}")
    if task == Task(ATTENTION):
        return attention_space(target)
    shapes = {MATMUL: "|".join(SHAPE_CLASSES), THREADS: "[0-9]{1,10}"}.get(task.kind)
    if not shapes or not _has_kernels(task.format) or not re.fullmatch(shapes, task.shape_class):
        raise ValueError(f"there is no task {str(task)[:80]!r}")
    if task.kind == THREADS:
        return dict.fromkeys(("prompt", "generation"), range(1, 2 * record.threads + 1))
    return {**matmul_space(target, FORMATS[task.format]), "layout": ["", *possible_layouts(task.format)]}
