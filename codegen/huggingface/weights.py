"""The tensors of a folder of safetensors files, read by rows."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from safetensors import SafetensorError, safe_open

from rowloom.codegen.files.stream import FLOATS, Bytes, TensorStream
from rowloom.codegen.huggingface.settings import Settings
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME

INDEX = "model.safetensors.index.json"


def shard_names(folder: Path) -> list[str]:
    shards = Settings.read(folder / INDEX, optional=True).section("weight_map").values.values()
    return sorted({Path(str(name)).name for name in shards}) or ["model.safetensors"]


def read_weights(folder: Path) -> dict[str, TensorStream]:
    weights: dict[str, TensorStream] = {}
    for shard in shard_names(folder):
        path = folder / shard
        if not path.is_file():
            raise RowloomError(f"{path} is missing; convert needs all the weights, as safetensors")
        try:
            safe_open(path, "numpy")  # checks the header, but does not tell where the bytes are
        except SafetensorError as error:
            raise RowloomError(
                f"{path} is damaged, cut off or a Git LFS pointer ({error}); download it again"
            ) from error
        weights |= {name: _stream(name, stored) for name, stored in SafetensorsLocal(path).tensors.items()}
    return weights


def _stream(name: str, stored: LocalTensor) -> TensorStream:
    place = stored.data_range
    if stored.dtype not in FLOATS:
        raise RowloomError(
            f"{name} in {place.filename} is {stored.dtype}; convert needs a model in F32, F16 or BF16"
        )

    def read(rows: range) -> AbstractContextManager[Bytes]:
        start, size = rows.start * stream.row_bytes, len(rows) * stream.row_bytes
        return nullcontext(np.fromfile(place.filename, np.uint8, size, offset=place.offset + start))

    stream = TensorStream(name, TYPES_BY_NAME[stored.dtype], stored.shape[::-1], read)
    return stream
