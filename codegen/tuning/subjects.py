"""What can be tuned: for each task its knobs, its candidates' libraries and the jobs that time them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rowloom.codegen.library.records.record import ATTENTION, MATMUL, Task, ThreadCounts
from rowloom.codegen.tuning.jobs import AttentionJob, Heads, Job, MatmulJob, Matrix
from rowloom.codegen.workload import MatrixShape, Workload, threads_task
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles import space
from rowloom.schedules.tiles.division import FEW_TOKENS
from rowloom.schedules.tiles.settings import (
    AttentionTiles,
    Hardware,
    MatmulTiles,
    TileSettings,
    default_attention_tiles,
    default_matmul_tiles,
    panel_operands,
)

Settings = Any  # a subject's own dataclass
PROMPT, GENERATION = 512, 1  # tokens
DEPTH = 2048
MOST_SHAPES = 3
WEIGHTS_PER_THREAD = 8 << 20  # of a matrix that is timed; more rows would only repeat the work
ATTENTION_SHARE = 0.1  # of the matrices' cost, at a usual depth


@dataclass(frozen=True)
class Knob:
    name: str
    options: Callable[[Settings], Iterable[Settings]]
    # Token counts, given the incumbent and a candidate. It must win at the first and lose at none.
    judged_at: Callable[[Settings, Settings], Sequence[int]]


def _at(*tokens: int) -> Callable[[Settings, Settings], Sequence[int]]:
    return lambda *_: tokens


def _values(name: str, values: Iterable[int], judged_at: Callable[..., Sequence[int]]) -> Knob:
    return Knob(name, lambda settings: [replace(settings, **{name: value}) for value in values], judged_at)


class Subject(ABC):
    task: Task
    cost: float
    default: Settings
    knobs: list[Knob]

    @abstractmethod
    def library(self, settings: Settings, so_far: TileSettings) -> tuple[list[str], TileSettings]:
        """The formats and the settings of a candidate's library, given what other subjects have reached."""

    @abstractmethod
    def jobs(self, settings: Settings, tokens: int) -> list[tuple[float, Job]]:
        """A workload: how often each job runs."""

    def checks(self, settings: Settings) -> list[Job]:
        jobs = [self.jobs(settings, tokens)[0][1] for tokens in (GENERATION, 37)]
        return [
            replace(job, matrix=_small(job.matrix.format, job.matrix.cols))
            if isinstance(job, MatmulJob)
            else job
            for job in jobs
        ]


class MatmulSubject(Subject):
    """The tiles of one layout."""

    def __init__(
        self, task: Task, shapes: Counter[MatrixShape], target: Target, hardware: Hardware, threads: int
    ):
        self.task, self.shapes, self.threads, self.cost = task, shapes, threads, shapes.total()
        format = FORMATS[task.format]
        self.default = default_matmul_tiles(target, format, hardware)
        values, many = space.matmul_space(target, format), _at(PROMPT, 32)
        longest = max(shape.cols for shape in shapes)

        def unrolled(tiles: MatmulTiles) -> list[MatmulTiles]:
            return [
                replace(tiles, unroll=n)
                for n in values["unroll"]
                if panel_operands(target, format, tiles).rolls
            ]

        self.knobs = [
            Knob("variant", partial(space.variants, target, format), many),
            _values("streams", values["streams"], _at(GENERATION, 2, 4)),
            Knob("tile", partial(space.register_tiles, target, format), many),
            _values("panel_columns", [n for n in values["panel_columns"] if 256 <= n < 2 * longest], many),
            _values("token_block", values["token_block"][1:], _at(PROMPT)),
            _values("prefetch_bytes", values["prefetch_bytes"], _at(GENERATION, 4)),
            Knob("unroll", unrolled, many),
        ]

    def library(self, settings: MatmulTiles, so_far: TileSettings) -> tuple[list[str], TileSettings]:
        key = self.task.format, self.task.shape_class
        return [self.task.format], replace(so_far, matmul={key: settings})

    def jobs(self, settings: MatmulTiles, tokens: int) -> list[tuple[float, Job]]:
        return _products(self.task.format, self.shapes, tokens, self.threads)

    def checks(self, settings: MatmulTiles) -> list[Job]:
        """Every height of tile has a kernel of its own."""
        matrix = _small(self.task.format, self.shapes.most_common(1)[0][0].cols)
        counts = {1, 2, 3, 8, 300, *range(FEW_TOKENS, FEW_TOKENS + 1 + settings.tile_tokens)}
        return [MatmulJob(matrix, tokens, self.threads) for tokens in sorted(counts)]


class LayoutSubject(Subject):
    """Whether a base type is worth repacking to its twin."""

    def __init__(self, task: Task, twin: MatmulSubject, default: MatmulTiles) -> None:
        self.task, self.twin, self.default, self.cost = task, twin, default, twin.cost / 10
        self.knobs = [_values("keep_layout", [False, True], _at(GENERATION, 4, PROMPT))]

    def library(self, settings: MatmulTiles, so_far: TileSettings) -> tuple[list[str], TileSettings]:
        own = {(self.task.format, self.task.shape_class): settings}
        return [self._layout(settings)], replace(so_far, matmul={**so_far.matmul, **own})

    def jobs(self, settings: MatmulTiles, tokens: int) -> list[tuple[float, Job]]:
        return _products(self._layout(settings), self.twin.shapes, tokens, self.twin.threads)

    def _layout(self, settings: MatmulTiles) -> str:
        return (self if settings.keep_layout else self.twin).task.format


class ThreadsSubject(Subject):
    """How many threads the costliest matrices want."""

    def __init__(self, task: Task, products: MatmulSubject) -> None:
        self.task, self.products = task, products
        cores = products.threads
        self.cost, self.default = products.cost / 10, ThreadCounts(cores, cores)
        counts = sorted({max(1, cores * quarters // 4) for quarters in (1, 2, 3, 4, 8)})
        self.knobs = [
            _values("generation", counts, _at(GENERATION)),
            _values("prompt", counts, _at(PROMPT, 16)),
        ]

    def library(self, settings: ThreadCounts, so_far: TileSettings) -> tuple[list[str], TileSettings]:
        return [self.task.format], so_far

    def jobs(self, settings: ThreadCounts, tokens: int) -> list[tuple[float, Job]]:
        threads = settings.generation if tokens == GENERATION else settings.prompt
        return [
            (count, replace(job, threads=threads))
            for count, job in self.products.jobs(self.products.default, tokens)
        ]


class AttentionSubject(Subject):
    def __init__(self, heads: Heads, cost: float, target: Target, threads: int) -> None:
        self.task, self.heads, self.cost, self.threads = Task(ATTENTION), heads, cost, threads
        self.default = default_attention_tiles(target)
        values, both = space.attention_space(target), _at(PROMPT, GENERATION)
        self.knobs = [
            _values("attention_tiles", values["attention_tiles"][3:], both),
            Knob("tile", partial(space.attention_register_tiles, target), both),
            _values("attention_page", values["attention_page"], both),
        ]

    def library(self, settings: AttentionTiles, so_far: TileSettings) -> tuple[list[str], TileSettings]:
        return ["F32"], replace(so_far, attention=settings)

    def jobs(self, settings: AttentionTiles, tokens: int) -> list[tuple[float, Job]]:
        return [(1, AttentionJob(self.heads, DEPTH, tokens, self.threads))]


def _small(format: str, cols: int) -> Matrix:
    """For checks: several steps of rows, and a part of one."""
    return Matrix(format, 208 + 3 * (FORMATS[format].rows == 1), cols, cold=False)


def _products(
    format: str, shapes: Counter[MatrixShape], tokens: int, threads: int
) -> list[tuple[float, Job]]:
    jobs: list[tuple[float, Job]] = []
    for shape, cost in shapes.most_common(MOST_SHAPES):
        rows = min(shape.rows, max(64, WEIGHTS_PER_THREAD * threads // shape.cols // 64 * 64))
        # Counts below a prompt's stand for themselves, for experts too.
        seen = max(1, round(tokens * shape.token_share)) if tokens == PROMPT else tokens
        jobs.append((cost / (rows * shape.cols), MatmulJob(Matrix(format, rows, shape.cols), seen, threads)))
    return jobs


def subjects_of(
    workload: Workload,
    heads: Heads | None,
    target: Target,
    hardware: Hardware,
    threads: int,
    choose_threads: bool,
) -> list[Subject]:
    """The costliest first, but for those that build on the tuned matrices."""
    shapes: dict[Task, Counter[MatrixShape]] = {}
    for (_, layout, shape_class), counts in workload.items():
        shapes.setdefault(Task(MATMUL, layout, shape_class), Counter()).update(counts)
    products = {
        task: MatmulSubject(task, counts, target, hardware, threads) for task, counts in shapes.items()
    }
    subjects: list[Subject] = [*products.values()]
    if heads:
        subjects.append(
            AttentionSubject(heads, ATTENTION_SHARE * sum(each.cost for each in subjects), target, threads)
        )
    subjects.sort(key=lambda subject: -subject.cost)
    for format, layout, shape_class in workload:
        if (task := Task(MATMUL, format, shape_class)) not in products:
            default = default_matmul_tiles(target, FORMATS[format], hardware)
            subjects.append(LayoutSubject(task, products[replace(task, format=layout)], default))
    return subjects + [ThreadsSubject(threads_task(workload), next(iter(products.values())))] * choose_threads
