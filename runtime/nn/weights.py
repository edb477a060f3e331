"""A file's tensors, checked against the shapes that the model expects and laid out for the kernels."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.file import GgufFile, StoredTensor
from rowloom.runtime.gguf.header import DAMAGED
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.memory import CACHE_LINE, reserve
from rowloom.runtime.native.abi import Weights
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.hyperparameters import USE_ADAPTER

ROUND_BYTES = 4 << 20  # that each thread repacks before the file's pages are dropped
MAX_SPLIT = 3
OTHER_MODALITIES = ("v.", "mm.", "a.")  # the tensors of image and sound encoders


@dataclass(frozen=True)
class _Repacking:
    stored: StoredTensor
    start: int  # of the source, in the stored tensor's bytes
    source: Tensor
    target: Tensor

    matrix_rows: int  # experts are a stack of matrices

    def release(self) -> None:
        self.stored.release(self.start, self.start + self.source.data.size)


class WeightStore:
    """Hands out tensors.

    A repacked matrix has its address at once and its contents after `fill`, so that a bad file is refused
    before any slow work.
    """

    def __init__(self, file: GgufFile, kernels: Kernels, repack: bool) -> None:
        self._file = file
        self._kernels = kernels
        self._repack = repack
        self._unused = dict.fromkeys(name for name in file.tensors if not name.startswith(OTHER_MODALITIES))
        self.held: list[object] = []  # keeps all that was handed out alive
        self._free: NDArray[np.uint8] | None = None
        self._pending: list[_Repacking] = []
        self._placed: dict[tuple[object, ...], list[Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._file.tensors

    def rows(self, name: str, maximum: int) -> int:
        rows = math.prod(self._stored(name).shape[1:])
        if rows > maximum:
            raise self._file.error(f"tensor {name!r} has {rows} rows, over the limit of {maximum}; {DAMAGED}")
        return rows

    def vector(self, name: str, *shape: int, positive: bool = False) -> NDArray[np.float32]:
        """A small tensor's values, end to end. The shape is GGUF's, with the fastest axis first."""
        stored = self._take(name, shape)
        if stored.type.name == "F32":
            values = stored.data.view(np.float32).copy()
        else:
            values = self._kernels.dequantize(self._supported(stored).matrix()).ravel()
        stored.release()
        valid = np.isfinite(values) & (values > 0 if positive else True)
        if not valid.all():
            raise self._file.error(f"tensor {name!r} holds the value {values[~valid][0]}; {DAMAGED}")
        self.held.append(values)
        return values

    def table(self, name: str, rows: int, cols: int) -> Tensor:
        """A matrix for look-ups only. It stays in the file, where rows that nobody asks for cost nothing."""
        return self._supported(self._take(name, (cols, rows))).matrix()

    def matrices(self, name: str, rows: Sequence[int], cols: int) -> list[Tensor]:
        """The parts of a matrix that stacks several, with so many rows each."""
        key = name, cols, *rows
        if key not in self._placed:  # a second use shares the memory
            stored = self._stackable(self._take(name, (cols, sum(rows))), rows)
            self._placed[key] = [
                self._place(stored, sum(rows[:i]), count, count) for i, count in enumerate(rows)
            ]
        return self._placed[key]

    def experts(self, name: str, experts: int, rows: Sequence[int], cols: int) -> list[Tensor]:
        """The parts of the first of `experts` matrices that follow one another in memory."""
        stored = self._stackable(self._take(name, (cols, sum(rows), experts)), rows)
        first = self._place(stored, 0, math.gcd(*rows), experts * sum(rows))
        return [_rows(first, sum(rows[:i]), count) for i, count in enumerate(rows)]

    def ignore(self, name: str) -> None:
        """The file may hold this tensor, which changes nothing."""
        self._unused.pop(name, None)

    def ignore_all(self, prefix: str) -> None:
        self._unused = {name: None for name in self._unused if not name.startswith(prefix)}

    def refuse_unused(self) -> None:
        for name in self._unused:
            raise self._file.error(f"tensor {name!r} has no place in this architecture; {USE_ADAPTER}")

    def fill(self, pool: ThreadPool, progress: Callable[[float], None]) -> None:
        """Repack on the threads that will read the result, dropping the file's pages on the way."""
        total = sum(job.source.data.size for job in self._pending)
        for job in self._pending:
            source, target = (ctypes.byref(Weights.of(tensor)) for tensor in (job.source, job.target))
            rounds = math.ceil(job.source.data.size / (pool.size * ROUND_BYTES))
            for index in range(rounds):
                pool.wake()
                self._kernels.library.rowloom_pool_repack(
                    pool.pointer, source, target, job.matrix_rows, index, rounds
                )
                job.release()
                progress(job.source.data.size / rounds / total)
        for job in self._pending:  # a page fault also maps pages nearby, which were dropped before
            job.release()
        self._pending = []

    def _place(self, stored: StoredTensor, first_row: int, rows: int, total_rows: int) -> Tensor:
        """Some rows of a tensor, in a layout in which every `rows` of them are a matrix."""
        cols = stored.shape[0]
        whole = _rows(stored.matrix(), first_row, total_rows)
        layout = self._kernels.fastest_layout(_rows(whole, 0, rows)) if self._repack else stored.type
        if layout != stored.type:
            target = Tensor(self._allocate(whole.data.size), layout, whole.rows, cols)
            start = first_row * stored.type.row_bytes(cols)
            self._pending.append(_Repacking(stored, start, whole, target, rows))
            whole = target
        self.held.append(whole)
        return whole

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if self._free is None:
            total = sum(tensor.data.size + MAX_SPLIT * CACHE_LINE for tensor in self._file.tensors.values())
            self._free = reserve(total, "the repacked weights", "run them from the file with --no-repack")
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken

    def _stored(self, name: str) -> StoredTensor:
        if name not in self:
            raise self._file.error(f"tensor {name!r} is missing; convert or download the model again")
        return self._file.tensors[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._stored(name)
        if (*stored.shape, 1, 1, 1)[:4] != (*shape, 1, 1, 1)[:4]:
            raise self._file.error(
                f"tensor {name!r} has the shape {list(stored.shape)}, where the metadata implies "
                f"{list(shape)}; {DAMAGED}"
            )
        self._unused.pop(name, None)
        self.held.append(stored)
        return stored

    def _stackable(self, stored: StoredTensor, rows: Sequence[int]) -> StoredTensor:
        if any(count % self._supported(stored).type.interleave for count in rows):
            raise self._file.error(
                f"tensor {stored.name!r} interleaves rows of different matrices; run `codegen repack --undo`"
            )
        return stored

    def _supported(self, stored: StoredTensor) -> StoredTensor:
        if not self._kernels.supports(stored.type):
            raise self._file.error(
                f"tensor {stored.name!r} is {stored.type.name}, which these kernels lack; "
                "`codegen info` lists the formats that `codegen build` can include"
            )
        return stored


def _rows(matrix: Tensor, first: int, count: int) -> Tensor:
    size = matrix.type.row_bytes(matrix.cols)
    return Tensor(matrix.data[first * size : (first + count) * size], matrix.type, count, matrix.cols)
