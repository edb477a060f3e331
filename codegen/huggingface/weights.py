"""The tensors of a folder of safetensors files, read by rows."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from safetensors import SafetensorError, safe_open

from rowloom.codegen.files.stream import FLOATS, Bytes, TensorStream
from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def entry_names(config: JsonObject) -> list[str]:
    """The files that Transformers tries in turn. Each holds the weights, or is an index of their shards."""
    if config.get("transformers_weights"):
        return [_within_folder(config.text("transformers_weights"), config.origin)]
    return [WHOLE, INDEX]


def shard_names(folder: Path, config: JsonObject) -> list[str]:
    """The files that Transformers would load. Saving a model again can leave others behind."""
    names = entry_names(config)
    entry = next((name for name in names if os.path.lexists(folder / name)), names[0])
    if not entry.endswith(".index.json"):
        return [entry]
    shards = JsonObject.read(folder / entry).section("weight_map")
    return sorted({_within_folder(shards.text(tensor), entry) for tensor in shards.values})


def _within_folder(name: str, origin: str) -> str:
    """An index may still have the path that a file was first saved at."""
    path = Path(name)
    if not path.name:
        raise RowloomError(f"{origin} names {name!r} as a file of weights; save the model again")
    return path.name if path.is_absolute() or ".." in path.parts else str(path)


def read_weights(folder: Path, config: JsonObject) -> dict[str, TensorStream]:
    weights: dict[str, TensorStream] = {}
    for shard in shard_names(folder, config):
        path = folder / shard
        if not path.is_file() and any(folder.glob("pytorch_model*.bin")):
            raise RowloomError(
                f"{path} is missing, and convert does not read pytorch_model.bin; "
                "load the model in Transformers and save it again as safetensors"
            )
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
