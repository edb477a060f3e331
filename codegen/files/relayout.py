"""Tensor streams that pass through the kernel library."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_128

from rowloom.codegen import build
from rowloom.codegen.files.stream import Bytes, TensorStream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME, TensorType
from rowloom.runtime.native.kernels import Kernels


def base_type(kind: TensorType) -> TensorType:
    return TYPES_BY_NAME[kind.base] if kind.base else kind


def kernels_for(kinds: Iterable[TensorType]) -> Kernels:
    """A library for these types and their base types."""
    return Kernels.load(build("native", {each.name for kind in kinds for each in (kind, base_type(kind))}))


def repacked(tensor: TensorStream, kind: TensorType, kernels: Kernels) -> TensorStream:
    """Each chunk is repacked back again, and must then have the checksum that it came with."""

    def repack(data: Bytes, rows: range) -> Bytes:
        checksum = xxh3_128(data.data).digest()
        result = kernels.repack(Tensor(data, tensor.type, len(rows), tensor.cols), kind)
        if xxh3_128(kernels.repack(result, tensor.type).data.data).digest() != checksum:
            raise RowloomError(
                f"{tensor.name} as {kind.name} does not undo to its input, so nothing was written; "
                "check that no program is changing the input, and try again"
            )
        return result.data

    return tensor.transformed(kind, repack)


def dequantized(tensor: TensorStream, kernels: Kernels) -> TensorStream:
    def dequantize(data: Bytes, rows: range) -> Bytes:
        return kernels.dequantize(Tensor(data, tensor.type, len(rows), tensor.cols)).view(np.uint8).ravel()

    return tensor.transformed(TYPES_BY_NAME["F32"], dequantize)
