"""A tensor whose bytes are made on demand, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.file import StoredTensor
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME, TensorType
from rowloom.schedules.quantizers import TILE_ROWS

Bytes = NDArray[np.uint8]

FLOATS = ("F32", "F16", "BF16")
CHUNK_WEIGHTS = 1 << 20  # small enough to stay in cache from one step to the next


@dataclass(frozen=True)
class TensorStream:
    """`read(rows)` lends the bytes of one of `chunks()`, and may be called from several threads."""

    name: str
    type: TensorType
    shape: tuple[int, ...]  # columns first, as in GGUF
    read: Callable[[range], AbstractContextManager[Bytes]]

    @classmethod
    def of_floats(cls, name: str, values: NDArray[Any]) -> "TensorStream":
        data = values.astype(np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
        return cls(name, TYPES_BY_NAME["F32"], values.shape[::-1], lambda rows: nullcontext(data[rows]))

    @classmethod
    def of_stored(cls, tensor: StoredTensor) -> "TensorStream":
        @contextmanager
        def read(rows: range) -> Iterator[Bytes]:
            start, stop = rows.start * stream.row_bytes, rows.stop * stream.row_bytes
            yield tensor.data[start:stop]
            tensor.release(start, stop)

        stream = cls(tensor.name, tensor.type, tensor.shape, read)
        return stream

    @property
    def cols(self) -> int:
        return self.shape[0]

    @property
    def matrix_rows(self) -> int:
        """Rows of one expert, or of the whole tensor if it has no experts."""
        return math.prod(self.shape[1:2])

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.cols)

    @property
    def size(self) -> int:
        return self.row_bytes * self.matrix_rows * self.matrices

    def chunks(self) -> Iterator[range]:
        """Ranges of rows, counted through all matrices, that cut no group of rows and span no two experts."""
        step = TILE_ROWS * max(1, CHUNK_WEIGHTS // (TILE_ROWS * self.cols))
        for matrix in range(self.matrices):
            first, end = matrix * self.matrix_rows, (matrix + 1) * self.matrix_rows
            for start in range(first, end, step):
                yield range(start, min(start + step, end))

    def transformed(self, kind: TensorType, transform: Callable[[Bytes, range], Bytes]) -> "TensorStream":
        """The same tensor in another type. `transform` returns new bytes, never a view of its input."""

        def read(rows: range) -> AbstractContextManager[Bytes]:
            with self.read(rows) as data:
                return nullcontext(transform(data, rows))

        return replace(self, type=kind, read=read)
