"""More copies of a random matrix than any cache holds, handed out in turn."""

import itertools

import numpy as np

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.memory import CACHE_LINE, reserve
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.timing_weights import timing_weights

COLD_BYTES = 384 << 20


class ColdWeights:
    def __init__(self) -> None:
        self._memory = reserve(COLD_BYTES, "weights to time", "free some memory")
        self.count = 0

    def fill(self, format: str, rows: int, cols: int) -> None:
        """Replace the matrices. The memory is kept, as touching it first is slow."""
        data = timing_weights(FORMATS[format], rows, cols, np.random.default_rng(0))
        stride = -(-data.size // CACHE_LINE) * CACHE_LINE
        if stride > self._memory.size:
            self._memory = reserve(stride, "weights to time", "choose a smaller matrix")
        self.count = self._memory.size // stride
        copies = self._memory[: self.count * stride].reshape(self.count, stride)[:, : data.size]
        copies[:] = data
        self._turns = itertools.cycle([Tensor(copy, format, rows, cols) for copy in copies])

    def take(self, count: int) -> list[Tensor]:
        return list(itertools.islice(self._turns, count))
