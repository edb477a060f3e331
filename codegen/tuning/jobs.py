"""The work that candidates are timed and checked on. Each job knows its inputs and its right result."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.timing_weights import timing_weights

Floats = NDArray[np.float32]


@lru_cache(32)
def _normal(*shape: int) -> Floats:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Matrix:
    format: str
    rows: int
    cols: int
    cold: bool = True  # it comes from memory, not from the cache

    def data(self) -> NDArray[np.uint8]:
        return timing_weights(FORMATS[self.format], self.rows, self.cols, np.random.default_rng(0))


@lru_cache(2)
def _values(matrix: Matrix) -> Floats:
    """From the format's definition, which shares no code with the kernels."""
    from rowloom.schedules.formats.definition import defined_weights

    return defined_weights(FORMATS[matrix.format], matrix.data(), matrix.rows, matrix.cols)


@dataclass(frozen=True)
class MatmulJob:
    matrix: Matrix
    tokens: int
    threads: int

    @property
    def format(self) -> str:
        return self.matrix.format

    def shrunk(self) -> "MatmulJob":
        """For a check: several steps of rows, and a part of one."""
        rows = 208 + 3 * (FORMATS[self.format].rows == 1)
        return replace(self, matrix=replace(self.matrix, rows=rows, cold=False))

    @property
    def tolerance(self) -> float:
        """Rounding both sides to bytes costs up to 0.02, and the activations to bf16 up to 0.003."""
        return 0.04 if FORMATS[self.format].scheme.code else 0.006

    @property
    def multiply_adds(self) -> int:
        return self.matrix.rows * self.matrix.cols * self.tokens

    @property
    def outputs(self) -> int:
        return self.matrix.rows

    def inputs(self) -> list[Floats]:
        return [_normal(self.tokens, self.matrix.cols)]

    def error(self, y: Floats) -> float:
        """Of the worst token, relative to the size of its terms."""
        (x,), w = self.inputs(), _values(self.matrix)
        return float(np.sqrt(((y - x @ w.T) ** 2 / (w * w).sum(axis=1)).mean(axis=1).max()))


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int


@dataclass(frozen=True)
class AttentionJob:
    heads: Heads
    depth: int
    tokens: int
    threads: int
    tolerance = 0.01
    format = "F32"  # a library must hold one

    def shrunk(self) -> "AttentionJob":
        return replace(self, depth=300)

    @property
    def multiply_adds(self) -> int:
        return self.outputs * self.tokens * (2 * self.depth + self.tokens)

    @property
    def outputs(self) -> int:
        return self.heads.queries * self.heads.size

    def inputs(self) -> list[Floats]:
        queries, keys, size = self.heads.queries, self.heads.keys, self.heads.size
        return [
            _normal(self.tokens, keys, queries // keys, size),
            _normal(self.depth + self.tokens, 2, keys, size),
        ]

    def error(self, y: Floats) -> float:
        (q, kv), errors = self.inputs(), []
        for token in {0, self.tokens // 2, self.tokens - 1}:
            keys, values = kv[: self.depth + token + 1].transpose(1, 2, 0, 3)
            weights = np.exp(q[token] @ keys.mT / 8)
            wanted = (weights / weights.sum(axis=2, keepdims=True) @ values).ravel()
            errors.append(np.linalg.norm(y[token] - wanted) / np.linalg.norm(wanted))
        return float(np.max(errors))


Job = MatmulJob | AttentionJob
