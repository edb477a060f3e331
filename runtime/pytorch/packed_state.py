"""A layer's weights as the bytes of a state dict, which holds them under the name of their layout.

Layers save the plain GGUF type. Earlier versions saved the layout that they ran in, and those load too.
"""

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, TensorType
from rowloom.runtime.native.kernels import Kernels

# A `_W16` layout cuts a block into parts of these sizes, and stores each part for 16 rows in turn.
WIDE_ROWS = 16
WIDE_PART_BYTES = {
    "F32": [4],
    "F16": [2],
    "Q4_1": [2, 2] + [4] * 4,
    "Q5_1": [2, 2] + [4] * 5,
    "IQ6_K": [2, 2] + [4] * 52,
}


def saved_layouts(kind: TensorType) -> list[str]:
    """The names under which a state dict may hold weights of this plain type."""
    names = [kind.name]
    if kind.name in INTERLEAVED_FORM:
        names.append(INTERLEAVED_FORM[kind.name].name)
    if kind.name in WIDE_PART_BYTES:
        names.append(f"{kind.name}_W{WIDE_ROWS}")
    return names


def unpack(kernels: Kernels, saved: Tensor, layout: str) -> Tensor:
    """The weights in plain rows. `saved` has their type and shape, and bytes in the order of `layout`."""
    if layout == saved.format:
        return saved
    if layout.endswith(f"_W{WIDE_ROWS}"):
        return Tensor(_transposed_back(saved), saved.type, saved.rows, saved.cols)
    return kernels.repack(Tensor(saved.data, layout, saved.rows, saved.cols), saved.type)


def _transposed_back(saved: Tensor) -> NDArray[np.uint8]:
    groups, blocks = saved.rows // WIDE_ROWS, saved.cols // saved.type.block_columns
    ends = WIDE_ROWS * np.cumsum(WIDE_PART_BYTES[saved.format])
    parts = np.split(saved.data.reshape(groups, blocks, -1), ends[:-1], axis=2)
    by_block = np.concatenate([part.reshape(groups, blocks, WIDE_ROWS, -1) for part in parts], axis=3)
    return by_block.swapaxes(1, 2).flatten()
