"""A weight matrix as GGUF stores it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TensorType, tensor_type


class Tensor:
    """A view of the bytes of a `rows` x `cols` matrix. Nothing is copied."""

    def __init__(self, data: Any, format: str | TensorType, rows: int, cols: int) -> None:
        kind = tensor_type(format)
        if rows < 1 or cols < 1 or not kind.holds(rows, cols):
            raise RowloomError(
                f"{kind.name} cannot hold a {rows} x {cols} matrix: it needs a positive multiple of "
                f"{kind.interleave} rows and of {kind.block_columns} columns"
            )
        view = memoryview(data)
        if not view.c_contiguous:
            raise RowloomError("the bytes of a tensor must be contiguous; use numpy.ascontiguousarray")
        expected = rows * kind.row_bytes(cols)
        if view.nbytes != expected:
            raise RowloomError(
                f"a {rows} x {cols} {kind.name} matrix has {expected} bytes, not {view.nbytes}"
            )
        self.data: NDArray[np.uint8] = np.frombuffer(view, np.uint8)
        self.type = kind
        self.rows = int(rows)
        self.cols = int(cols)

    @property
    def format(self) -> str:
        return self.type.name

    def __repr__(self) -> str:
        return f"Tensor({self.format}, rows={self.rows}, cols={self.cols})"
