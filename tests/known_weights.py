"""Stored matrices with the values that other projects give them: gguf, ik_llama.cpp and llama.cpp."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest

from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights

# Bases that the vectors hold although they do not repack.
VECTOR_FILES = {name: kind.name for name, kind in INTERLEAVED_FORM.items()} | {
    "Q8_K": "Q8_K_R8",
    "Q8_KV": "Q8_KV_R8",
    "IQ6_K": "extra/IQ6_K",
}
IN_GGUF = ["F32", "F16", *(kind.name for kind in gguf.quants._type_traits)]
IN_LLAMA_CPP = ["Q1_0", "Q2_0", "F8_E4M3", "NVFP4"]
IN_IK = ["IQ1_BN", "IQ2_KS", "IQ3_KS", "IQ4_KSS", "IQ2_KL", "IQ1_KT", "IQ2_KT", "IQ3_KT", "IQ4_KT"]
IN_VECTORS = [name for name in FORMATS if name in VECTOR_FILES or tensor_type(name).interleave > 1]
SOURCES = {"gguf": IN_GGUF, "vectors": IN_VECTORS, "llama.cpp": IN_LLAMA_CPP, "ik_llama.cpp": IN_IK}


@dataclass
class Known:
    data: np.ndarray
    values: np.ndarray
    tolerance: object = 0

    def matches(self, found):
        return (np.abs(found - self.values) <= self.tolerance).all()


def seeded_bytes(format, rows=48, cols=768):
    return random_weights(FORMATS[format], rows, cols, np.random.default_rng(0))


def known_weights(source, format, request):
    if source == "vectors":
        return list(from_vectors(format, request.getfixturevalue("vectors")))
    data = seeded_bytes(format).reshape(48, -1)
    if source == "gguf":
        return [Known(data, gguf.quants.dequantize(data, gguf.GGMLQuantizationType[format]))]
    return [Known(data, from_peer(source, format, data, 768))]


def from_vectors(format, folder):
    name = VECTOR_FILES.get(format, format)
    arrays = np.load(folder / f"{name}.npz")
    for prefix in ("", "raw_"):
        values = arrays[f"{prefix}dequantized"]
        data, tolerance = arrays[prefix + ("repacked" if name == format else "base")], 0
        if format == "Q8_K":  # the vectors have its scale rounded to f16
            tolerance = np.abs(values) * 2**-10 + 127 * 2**-24
        elif format == "IQ6_K":  # the vectors follow a cubic, which is up to 0.49 from the table
            blocks = data.reshape(-1, 212)
            scales = blocks[:, :2].view(np.float16).astype(np.float32) * blocks[:, 4:20].view(np.int8)
            tolerance = 0.495 * np.abs(np.repeat(scales, 16)).reshape(values.shape)
        yield Known(data, values, tolerance)


def peers_dequantizer(source, format):
    function = getattr(_ggml(source), f"dequantize_row_{format.lower()}", None)
    return function or pytest.skip(f"this {source} has no {format}")


def from_peer(source, format, rows, cols):
    """Each row of bytes through the peer's own dequantiser."""
    dequantize = peers_dequantizer(source, format)
    values, scales = np.empty((len(rows), cols), np.float32), np.float32(1)
    if format == "IQ1_BN":  # this one takes a row's blocks, and leaves its scale to the caller
        rows, scales = rows[:, 2:].copy(), rows[:, :2].copy().view(np.float16)
    for row, result in zip(rows, values, strict=True):
        dequantize(
            ctypes.c_void_p(row.ctypes.data), ctypes.c_void_p(result.ctypes.data), ctypes.c_int64(cols)
        )
    return values * scales


class _InitParameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


@cache
def _ggml(source):
    variable, name = ("LLAMA_CPP_BIN", "ggml-base") if source == "llama.cpp" else ("IK_LLAMA_BIN", "ggml")
    programs = Path(os.environ.get(variable, "absent/bin"))
    for folder in (programs, programs.parent / "lib", programs.parent / "ggml/src"):
        if (folder / f"lib{name}.so").exists():
            library = ctypes.CDLL(folder / f"lib{name}.so")
            library.ggml_init(_InitParameters(1024, None, True))  # fills its table of 16-bit floats
            return library
    pytest.skip(f"needs lib{name}.so near ${variable}")
