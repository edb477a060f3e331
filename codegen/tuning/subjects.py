"""What can be tuned: for each task its knobs, and the jobs that time and check its candidates."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rowloom.codegen.library.layouts import faster_layouts, layout_for, possible_layouts
from rowloom.codegen.library.records.record import ATTENTION, MATMUL, Record, Task
from rowloom.codegen.tuning.comparison import LEAST_GAIN
from rowloom.codegen.tuning.jobs import AttentionJob, Heads, Job, MatmulJob, Matrix
from rowloom.codegen.workload import MatrixShape, Workload, threads_task
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles import space
from rowloom.schedules.tiles.division import FEW_TOKENS
from rowloom.schedules.tiles.settings import MatmulTiles, unrolled_token_counts

Settings = Any  # a task's own dataclass
Steps = tuple[int, ...]  # the tokens in each of some steps, which are timed as one
PROMPT: Steps = (512,)
SHORT_PROMPT: Steps = (32,)
GENERATION: Steps = (1, 2, 4, 6)  # a token and the guesses that follow it
WORKLOADS = {"prompt": PROMPT, "generation": GENERATION}
ATTENTION_DEPTH = 2048
ATTENTION_SHARE = 0.1  # of the matrices' cost, at a usual depth
MOST_SHAPES = 3
WEIGHTS_PER_THREAD = 8 << 20  # of a matrix that is timed; more rows would only repeat the work
LEAST_GAIN_OF_A_COPY = 1.05  # over weights that would otherwise run from the mapped file


@dataclass(frozen=True)
class Knob:
    name: str
    options: Callable[[Settings], Iterable[Settings]]  # given the best so far
    wins_at: Steps  # where a candidate must be faster
    holds_at: Sequence[Steps] = ()  # where it must not be slower
    least_gain: float = LEAST_GAIN


def _each(name: str, values: Iterable[object]) -> Callable[[Settings], list[Settings]]:
    return lambda settings: [replace(settings, **{name: value}) for value in values]


class Subject(ABC):
    task: Task
    cost: float
    knobs: list[Knob]
    least_step_gain = 1.0  # of a model's whole steps, where the kernels have won

    @abstractmethod
    def jobs(self, settings: Settings, tokens: int) -> Sequence[tuple[float, Job]]:
        """The work of a step: how often each job runs."""

    def checks(self, settings: Settings) -> Sequence[Job]:
        return [self.jobs(settings, tokens)[0][1].shrunk() for tokens in (1, 2, 3, 8, 37)]

    def formats(self, settings: Settings) -> list[str]:
        """Those that a candidate's library needs."""
        return sorted({job.format for _, job in self.jobs(settings, 1)})


class MatmulSubject(Subject):
    """The tiles of one layout."""

    def __init__(self, task: Task, shapes: Counter[MatrixShape], target: Target, threads: int) -> None:
        self.task, self.shapes, self.threads, self.cost = task, shapes, threads, shapes.total()
        format = FORMATS[task.format]
        unrolled = tuple(n for n in GENERATION if n in unrolled_token_counts(target, format))
        looped = tuple(n for n in GENERATION if n not in unrolled)
        streams, alone, most = partial(space.stream_counts, target, format), [(1,)], [(FEW_TOKENS,)]
        self.knobs = [
            Knob("batch_streams", partial(streams, "batch_streams"), looped, most),
            Knob("streams", partial(streams, "streams"), unrolled, alone),
            Knob("variant", partial(space.variants, target, format), PROMPT, [SHORT_PROMPT]),
            Knob(
                "batch_prefetch_bytes", partial(space.nearby_distances, "batch_prefetch_bytes"), looped, most
            ),
            Knob("prefetch_bytes", partial(space.nearby_distances, "prefetch_bytes"), unrolled, alone),
            Knob("tile", partial(space.register_tiles, target, format), PROMPT, [SHORT_PROMPT]),
        ]

    def jobs(self, settings: MatmulTiles, tokens: int) -> list[tuple[float, MatmulJob]]:
        return list(_products(lambda _: self.task.format, self.shapes, tokens, self.threads))

    def checks(self, settings: MatmulTiles) -> Sequence[Job]:
        """Every height of tile has a kernel of its own."""
        job = self.jobs(settings, 1)[0][1].shrunk()
        counts = {1, 2, 3, 4, 8, 300, *range(FEW_TOKENS, FEW_TOKENS + 1 + settings.tile_tokens)}
        return [replace(job, tokens=tokens) for tokens in sorted(counts)]


class LayoutSubject(Subject):
    """Which layout the matrices of a stored format are repacked to, if any."""

    def __init__(self, task: Task, shapes: Counter[MatrixShape], target: Target, threads: int) -> None:
        self.task, self.shapes, self.target, self.threads = task, shapes, target, threads
        self.cost = shapes.total() / 3
        copied = faster_layouts(target, task.format)
        default = copied[0].name if copied else task.format
        choices = ["" if name == default else name for name in possible_layouts(task.format)]
        least_gain = LEAST_GAIN if copied else LEAST_GAIN_OF_A_COPY
        self.knobs = [Knob("layout", _each("layout", choices), GENERATION, [(1,), PROMPT], least_gain)]

    def layout(self, chosen: str, shape: MatrixShape) -> str:
        return layout_for(self.target, self.task.format, shape.rows, shape.cols, chosen)

    def jobs(self, settings: MatmulTiles, tokens: int) -> list[tuple[float, MatmulJob]]:
        return list(_products(partial(self.layout, settings.layout), self.shapes, tokens, self.threads))


class ThreadsSubject(Subject):
    """How many threads the costliest matrices want."""

    def __init__(self, task: Task, products: MatmulSubject) -> None:
        self.task, self.products, self.cost = task, products, products.cost / 10
        counts = sorted({max(1, products.threads * quarters // 4) for quarters in (1, 2, 3, 4, 8)})
        self.knobs = [
            Knob("generation", _each("generation", counts), GENERATION),
            Knob("prompt", _each("prompt", counts), PROMPT, [SHORT_PROMPT]),
        ]

    def jobs(self, settings: Settings, tokens: int) -> list[tuple[float, MatmulJob]]:
        threads = settings.generation if tokens <= FEW_TOKENS else settings.prompt
        return list(_products(lambda _: self.products.task.format, self.products.shapes, tokens, threads))


class AttentionSubject(Subject):
    least_step_gain = 0.99  # the steps have too short a context to show a gain

    def __init__(self, heads: Heads, cost: float, target: Target, threads: int) -> None:
        self.task, self.heads, self.cost, self.threads = Task(ATTENTION), heads, cost, threads
        self.knobs = [Knob("tile", partial(space.attention_register_tiles, target), PROMPT, [GENERATION])]

    def jobs(self, settings: Settings, tokens: int) -> list[tuple[float, AttentionJob]]:
        return [(1, AttentionJob(self.heads, ATTENTION_DEPTH, tokens, self.threads))]


def _products(
    layout: Callable[[MatrixShape], str], shapes: Counter[MatrixShape], tokens: int, threads: int
) -> Iterator[tuple[float, MatmulJob]]:
    """Of the shapes with the same columns, the costliest stands for all."""
    costliest: dict[int, MatrixShape] = {}
    costs: Counter[MatrixShape] = Counter()
    for shape, cost in shapes.most_common():
        costs[costliest.setdefault(shape.cols, shape)] += cost
    for shape, cost in costs.most_common(MOST_SHAPES):
        rows = min(shape.rows, max(64, WEIGHTS_PER_THREAD * threads // shape.cols // 64 * 64))
        seen = max(1, round(tokens * shape.token_share)) if (tokens,) == PROMPT else tokens
        yield cost / (rows * shape.cols), MatmulJob(Matrix(layout(shape), rows, shape.cols), seen, threads)


def subjects_of(
    workload: Workload,
    heads: Heads | None,
    target: Target,
    threads: int,
    choose_threads: bool,
    records: Mapping[Task, Record],
) -> list[Subject]:
    """The costliest first. Tiles are tuned for the layouts that the records have chosen so far."""
    subjects: list[Subject] = []
    running: dict[Task, Counter[MatrixShape]] = defaultdict(Counter)
    for (format, shape_class), shapes in workload.items():
        stored = LayoutSubject(Task(MATMUL, format, shape_class), shapes, target, threads)
        chosen = records[stored.task].tuned.layout if stored.task in records else ""
        for shape, cost in shapes.items():
            running[Task(MATMUL, stored.layout(chosen, shape), shape_class)][shape] += cost
        subjects.append(stored)
    products = [MatmulSubject(task, shapes, target, threads) for task, shapes in running.items()]
    subjects += products
    if heads:
        share = ATTENTION_SHARE * sum(each.cost for each in products)
        subjects.append(AttentionSubject(heads, share, target, threads))
    if choose_threads:
        subjects.append(ThreadsSubject(threads_task(workload), products[0]))
    return sorted(subjects, key=lambda subject: -subject.cost)
