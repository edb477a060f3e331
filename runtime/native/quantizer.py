"""The one weight quantiser in a library, which makes the 4-bit copy that a model drafts with."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.kernels import Kernels

DRAFT_FORMAT = "Q4_0"
TILE_ROWS = 16
SCRATCH_BYTES = 4096  # for each column of a block


def quantize(kernels: Kernels, weights: NDArray[np.float32]) -> Tensor:
    """[rows, cols] in DRAFT_FORMAT, which the library must have."""
    kind, (rows, cols) = tensor_type(DRAFT_FORMAT), weights.shape
    padded = np.pad(weights, ((0, -rows % TILE_ROWS), (0, 0))) if rows % TILE_ROWS else weights
    tiles, blocks = len(padded) // TILE_ROWS, cols // kind.block_columns
    out = np.empty(len(padded) * kind.row_bytes(cols), np.uint8)
    scratch = np.empty(SCRATCH_BYTES * kind.block_columns, np.uint8)
    # A weight that does not fit only spoils guesses, so nobody looks at `failed`.
    importance, failed = np.ones(cols, np.float32), np.empty(TILE_ROWS, np.int32)
    addresses = (ctypes.c_void_p(array.ctypes.data) for array in (padded, importance, scratch, out, failed))
    kernels.library.rowloom_quantize_draft(*addresses, tiles, blocks)
    return Tensor(out[: rows * kind.row_bytes(cols)], kind, rows, cols)
