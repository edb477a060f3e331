"""GGUF metadata, in which a value's Python or NumPy type says how it is stored."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.header import ARRAY, SCALAR_CODES, STRING
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME

Value = str | list[str] | np.generic | NDArray[Any]
Metadata = dict[str, Value]

ARCHITECTURE = "general.architecture"
FILE_TYPE = "general.file_type"
# Mixes such as Q4_K_S share their interleaved file type with Q4_K_M, so `repack` remembers them for --undo.
MIXTURE_KEY = "repack.base_file_type"
NUMBER_IDS = {np.dtype(code): type_id for type_id, code in SCALAR_CODES.items()}


def stored_metadata(file: GgufFile) -> Metadata:
    """A file's metadata, without the keys that make it one shard of several."""

    def typed(value: Any, type_id: int) -> Any:
        return value if type_id == STRING else np.array(value, SCALAR_CODES[type_id])[()]

    keys = (key for key in file.metadata if not key.startswith("split."))
    return {key: typed(file.metadata[key], file.metadata_types[key][-1]) for key in keys}


def type_metadata(file_type: int | None) -> Metadata:
    # Q8_K_R16 has no file type of its own.
    label = file_type if file_type is not None else TYPES_BY_NAME["Q8_K_R8"].file_type
    return {FILE_TYPE: np.uint32(label or 0), "general.quantization_version": np.uint32(2)}


def encode_strings(*texts: str) -> bytes:
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    return b"".join([len(data).to_bytes(8, "little") + data for data in encoded])


def encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encode_strings(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + encode_strings(*value)
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, NUMBER_IDS[value.dtype], value.size) + value.tobytes()
    return struct.pack("<I", NUMBER_IDS[value.dtype]) + value.tobytes()
