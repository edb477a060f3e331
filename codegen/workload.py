"""Which matrices a machine will multiply, and how much of its time each takes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rowloom.codegen.files.roles import READ_BY_ROW
from rowloom.codegen.library.records.record import THREADS, Task
from rowloom.runtime.gguf.file import GgufFile, StoredTensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.tiles.settings import shape_class

COMMON_FORMATS = ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "Q6_0", "BF16")
SMALLEST_SHARE = 0.01  # of a model's work that is worth tuning for


@dataclass(frozen=True)
class MatrixShape:
    rows: int
    cols: int
    token_share: float = 1  # an expert sees only some of the tokens


# Each shape's multiply-adds, by the stored format and the shape class.
Workload = dict[tuple[str, str], Counter[MatrixShape]]


def workload_of_formats(names: Iterable[str]) -> Workload:
    shapes = [(MatrixShape(4096, 4096), 4), (MatrixShape(3072, 1024), 1)]
    return _gathered((tensor_type(name.strip()).name, *shape) for name in names for shape in shapes)


def multiplied_tensors(file: GgufFile) -> Iterator[tuple[StoredTensor, float]]:
    """A model's matrices, each with the share of it that one token goes through."""
    used = file.integer(f"{file.text('general.architecture')}.expert_used_count", 0)
    for name, tensor in file.tensors.items():
        looked_up = READ_BY_ROW.search(name) and "output.weight" in file.tensors
        if len(tensor.shape) > 1 and tensor.type.name in FORMATS and not looked_up:
            yield tensor, min(1, used / math.prod(tensor.shape[2:])) if used else 1


def workload_of_model(file: GgufFile) -> Workload:
    matrices = (
        (
            tensor.type.name,
            MatrixShape(tensor.shape[1], tensor.shape[0], share),
            math.ceil(math.prod(tensor.shape) * share),
        )
        for tensor, share in multiplied_tensors(file)
    )
    workload = _gathered(matrices)
    least = SMALLEST_SHARE * sum(shapes.total() for shapes in workload.values())
    return {key: shapes for key, shapes in workload.items() if shapes.total() >= least}


def threads_task(workload: Workload) -> Task:
    (format, _), shapes = next(iter(workload.items()))
    return Task(THREADS, format, str(shapes.most_common(1)[0][0].cols))


def _gathered(matrices: Iterable[tuple[str, MatrixShape, int]]) -> Workload:
    """The costliest first."""
    workload: Workload = defaultdict(Counter)
    for format, shape, cost in matrices:
        workload[format, shape_class(shape.cols)][shape] += cost
    return dict(sorted(workload.items(), key=lambda item: -item[1].total()))
