"""The speed of matrix products alone, for each format, on weights that come from memory."""

import json
import statistics
import time
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from rowloom.codegen.benchmarks.ceilings import Ceilings
from rowloom.codegen.benchmarks.cold_weights import ColdWeights
from rowloom.codegen.benchmarks.ggml_peer import GgmlPeer
from rowloom.codegen.system.progress import track
from rowloom.codegen.system.table import markdown
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.memory import reserve
from rowloom.runtime.native.abi import Weights
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.operators import Operators
from rowloom.runtime.native.program import Operation, Program, Segment
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tiles.operands import exact_operands

ROWS = COLS = 4096
Y_STRIDE = ROWS + 16  # floats; an odd number of cache lines, as in a model
SECONDS_PER_TRY = 0.012
SETTLING_SECONDS = 0.03  # for one side's threads to stop spinning before the other is timed


@dataclass(frozen=True)
class ProductSpeed:
    format: str
    layout: str  # that it ran in
    tokens: int
    multiply_adds: float  # a second, as are the next three
    read_bytes: float
    read_ceiling: float
    peer_multiply_adds: float | None
    ceiling: str  # the lower of "memory" and the operands' multiply-add rate
    share: float


def time_products(kernels: Kernels, matrices: Sequence[Tensor], x: np.ndarray, pool: ThreadPool) -> float:
    """Seconds for each matrix times `x`, activation quantisation included.

    As in a model, and in a peer's graph, they are one native call. A first run wakes the threads.
    """
    operators, y = Operators(kernels.manifest), reserve(4 * len(x) * Y_STRIDE, "results", "use fewer tokens")
    rows = {
        "x": operators.rows(x.ctypes.data, x.strides[0], COLS),
        "y": [operators.rows(y.ctypes.data, 4 * Y_STRIDE, ROWS)],
    }
    products = [operators.arguments("project", count=1, w=[Weights.of(w)], **rows) for w in matrices]
    program = Program(kernels.library, operators, [Operation("project", each) for each in products], len(x))
    step = [Segment(0, len(x), 0)]
    return timeit.repeat(lambda: program.run(pool, step), number=1, repeat=2)[1] / len(matrices)


def measure_products(
    kernels: Kernels,
    formats: Sequence[str],
    token_counts: Sequence[int],
    threads: int,
    repetitions: int,
    ceilings: Ceilings,
    peer: GgmlPeer | None,
    repack: bool,
) -> Iterator[ProductSpeed]:
    """Medians, with our tries and the peer's taking turns."""
    weights, pool = ColdWeights(), ThreadPool(kernels.library, threads)
    for format in track(formats, "Timing products"):
        size = ROWS * tensor_type(format).row_bytes(COLS)
        stored = Tensor(np.empty(size, np.uint8), format, ROWS, COLS)
        layout = kernels.fastest_layout(stored).name if repack else format
        weights.fill(layout, ROWS, COLS)
        element = exact_operands(TARGETS[kernels.target], FORMATS[format]).element
        for tokens in token_counts:
            x, work = (
                np.random.default_rng(0).standard_normal((tokens, COLS), np.float32),
                tokens * ROWS * COLS,
            )
            computing = work / ceilings.multiply_adds[element]
            count = max(1, round(SECONDS_PER_TRY / time_products(kernels, weights.take(4), x, pool)))
            ours, theirs, rates = [], [], [ceilings.read_bytes()]
            for _ in range(repetitions):
                # The bandwidth drifts, so where it may be the ceiling it takes turns too.
                if size / rates[0] > computing / 1.5:
                    rates.append(ceilings.read_bytes())
                ours.append(time_products(kernels, weights.take(count), x, pool))
                if peer and None not in theirs:
                    time.sleep(SETTLING_SECONDS)
                    theirs.append(peer.seconds(format, ROWS, COLS, tokens, threads, count))
                    time.sleep(SETTLING_SECONDS)
            seconds, others = statistics.median(ours), [each for each in theirs if each]
            floors = {"memory": size / statistics.median(rates), element: computing}
            ceiling = max(floors, key=floors.__getitem__)
            yield ProductSpeed(
                format=format,
                layout=layout,
                tokens=tokens,
                multiply_adds=work / seconds,
                read_bytes=size / seconds,
                read_ceiling=statistics.median(rates),
                peer_multiply_adds=work * count / statistics.median(others) if others else None,
                ceiling=ceiling,
                share=floors[ceiling] / seconds,
            )


def as_json(speeds: Sequence[ProductSpeed], ceilings: Ceilings) -> str:
    return json.dumps({"ceilings": ceilings.multiply_adds, "products": list(map(asdict, speeds))}, indent=2)


def as_table(speeds: Sequence[ProductSpeed], ceilings: Ceilings) -> str:
    def cell(speed: ProductSpeed) -> str:
        text = f"{speed.multiply_adds / 1e9:.0f} ({speed.share:.0%} {speed.ceiling})"
        return text + (
            f" {speed.multiply_adds / speed.peer_multiply_adds:.2f}x" if speed.peer_multiply_adds else ""
        )

    counts = list(dict.fromkeys(speed.tokens for speed in speeds))
    rows = [["format", "run as", *(f"{count} token{'s' * (count > 1)}" for count in counts)]]
    for first in range(0, len(speeds), len(counts)):
        rows.append(
            [speeds[first].format, speeds[first].layout, *map(cell, speeds[first : first + len(counts)])]
        )
    rates = ", ".join(f"{element} {rate / 1e9:.0f}" for element, rate in ceilings.multiply_adds.items())
    reads = [speed.read_ceiling / 1e9 for speed in speeds]
    legend = f"G multiply-adds/s on {ROWS} x {COLS} (share of the lower ceiling), and any ratio to the peer."
    return "\n".join(
        [
            markdown(rows),
            "",
            legend,
            f"Ceilings: {rates} G/s; memory {min(reads):.0f} to {max(reads):.0f} GB/s.",
        ]
    )
