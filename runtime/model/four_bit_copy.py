"""A 4-bit copy of a model's matrices, in memory, for the model to draft with."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rowloom.runtime.gguf.file import GgufFile, StoredTensor
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.memory import reserve
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.quantizer import DRAFT_FORMAT, TILE_ROWS, quantize

LEAST_BITS = 8  # for each weight of a matrix that is worth copying
PIECE_WEIGHTS = 1 << 18  # as floats, they stay in a core's cache


def four_bit_copy(file: GgufFile, kernels: Kernels, threads: int) -> GgufFile:
    """The file, with each large matrix replaced by a copy that is already in its fastest layout."""
    wide = [tensor for tensor in file.tensors.values() if _is_wide_matrix(tensor, file)]
    narrow = [tensor for tensor in file.tensors.values() if _bits(tensor) < LEAST_BITS]
    if sum(tensor.data.size for tensor in wide) <= sum(tensor.data.size for tensor in narrow):
        raise file.error(
            f"a 4-bit copy would be no faster, since most weights have under {LEAST_BITS} bits already; "
            "draft with a smaller model, or with lookup"
        )
    if not kernels.supports(DRAFT_FORMAT):
        raise file.error(f"drafting with a 4-bit copy needs {DRAFT_FORMAT} kernels; add that to the formats")

    pool = ThreadPoolExecutor(threads)
    try:
        copies = {tensor.name: _copy(tensor, kernels, pool) for tensor in wide}
    finally:
        pool.shutdown(cancel_futures=True)
    return replace(file, tensors=file.tensors | copies)


def _bits(tensor: StoredTensor) -> float:
    return 8 * tensor.data.size / math.prod(tensor.shape)


def _is_wide_matrix(tensor: StoredTensor, file: GgufFile) -> bool:
    is_output = tensor.name == "token_embd.weight" and "output.weight" not in file.tensors
    is_table = "token_embd" in tensor.name and not is_output  # a step reads one row of it
    is_router = "ffn_gate_inp" in tensor.name  # small, and a slight error picks other experts
    cols, rows = (*tensor.shape, 1)[:2]
    fits = rows >= TILE_ROWS and tensor_type(DRAFT_FORMAT).holds(rows, cols)
    return (
        fits and _bits(tensor) >= LEAST_BITS and not (is_table or is_router or tensor.name.endswith(".bias"))
    )


def _copy(stored: StoredTensor, kernels: Kernels, pool: ThreadPoolExecutor) -> StoredTensor:
    source, kind = stored.matrix(), tensor_type(DRAFT_FORMAT)
    cols, rows = stored.shape[:2]
    row_bytes = kind.row_bytes(cols)
    data = reserve(source.rows * row_bytes, "the 4-bit copy", "draft with lookup")
    layout = kernels.fastest_layout(Tensor(data[: rows * row_bytes], kind, rows, cols))
    group = math.lcm(TILE_ROWS, layout.interleave, source.type.interleave)
    step = group * max(1, PIECE_WEIGHTS // (group * cols))

    def copy_piece(first: int) -> None:
        count, size = min(step, source.rows - first), source.type.row_bytes(cols)
        piece = Tensor(source.data[first * size : (first + count) * size], source.type, count, cols)
        out = data[first * row_bytes : (first + count) * row_bytes]
        kernels.repack(quantize(kernels, kernels.dequantize(piece)), layout, out=out)

    list(pool.map(copy_piece, range(0, source.rows, step)))
    stored.release()
    return replace(stored, type=layout, data=data)
