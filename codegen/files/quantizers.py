"""Tensor streams that pass through the generated weight quantisers."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from rowloom.codegen.files.imatrix import Floats
from rowloom.codegen.files.quantizer_library import Job, load_quantizers
from rowloom.codegen.files.stream import FLOATS, Bytes, TensorStream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TensorType
from rowloom.runtime.memory import reserve
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.quantizers import SCRATCH_BYTES, TILE_ROWS

MAX_COLUMNS = 1 << 24  # kernels index a tile's bytes with 32 bits
MAX_SEARCHED_COLUMNS = 1 << 18  # a format with a row header has its whole rows in scratch memory
INFINITY_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}


class Quantizers:
    """Kernels for some jobs. Any thread may read the streams that they make."""

    def __init__(self, jobs: Iterable[Job], target: str = "native") -> None:
        self._kernels = load_quantizers(jobs, target)
        self._scratch = threading.local()

    def quantized(
        self, tensor: TensorStream, kind: TensorType, importance: Floats | None = None
    ) -> TensorStream:
        """`importance` is [experts, columns]."""
        format = FORMATS[kind.name]
        limit = MAX_SEARCHED_COLUMNS if format.header_bytes else MAX_COLUMNS
        if tensor.cols > limit:
            raise RowloomError(
                f"{tensor.name} has {tensor.cols} columns, over {kind.name}'s limit of {limit}"
            )
        kernel = self._kernels[tensor.type.name, kind.name, importance is not None]
        # Plain floats have no blocks, so rows of any length can be cut anew into rows that fit.
        cols = format.columns if kind.name in FLOATS else tensor.cols
        blocks, tile_bytes = cols // format.columns, TILE_ROWS * tensor.type.row_bytes(cols)

        def quantize(data: Bytes, rows: range) -> Bytes:
            whole_tiles = np.pad(data, (0, -data.size % tile_bytes)) if data.size % tile_bytes else data
            tiles = whole_tiles.size // tile_bytes
            weights = (
                np.ones(cols, np.float32)
                if importance is None
                else importance[rows.start // tensor.matrix_rows]
            )
            out = np.empty(tiles * TILE_ROWS * kind.row_bytes(cols), np.uint8)
            failed = np.zeros(TILE_ROWS, np.int32)
            scratch = self._own_scratch(SCRATCH_BYTES * (cols if format.header_bytes else format.columns))
            arrays = whole_tiles, weights, scratch, out, failed
            kernel(*(array.ctypes.data for array in arrays), tiles, blocks)
            if failed.any():
                _check_finite(tensor, data, rows)
                raise RowloomError(f"{tensor.name} has a weight too large for {kind.name}; keep it in BF16")
            return out[: len(rows) * kind.row_bytes(tensor.cols)]

        return tensor.transformed(kind, quantize)

    def _own_scratch(self, size: int) -> Bytes:
        """This thread's. Only the pages that a kernel touches take memory."""
        if len(getattr(self._scratch, "bytes", ())) < size:
            self._scratch.bytes = reserve(size, "the quantiser", "ask for fewer threads with -t")
        scratch: Bytes = self._scratch.bytes
        return scratch


def checked(tensor: TensorStream) -> TensorStream:
    """The same bytes, provided that they hold no float that is NaN or infinite."""

    @contextmanager
    def read(rows: range) -> Iterator[Bytes]:
        with tensor.read(rows) as data:
            _check_finite(tensor, data, rows)
            yield data

    return replace(tensor, read=read) if tensor.type.name in FLOATS else tensor


def _check_finite(tensor: TensorStream, data: Bytes, rows: range) -> None:
    infinity = INFINITY_BITS[tensor.type.name]
    exponents = data.view(f"u{tensor.type.block_bytes}") & infinity
    if exponents.max() == infinity:
        row = rows.start + int(exponents.argmax()) // tensor.cols
        raise RowloomError(
            f"{tensor.name} has a NaN or infinite weight in row {row}, so nothing was written; "
            "download or convert the model again"
        )
