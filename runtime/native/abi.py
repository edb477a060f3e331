"""The library's C interface, for ctypes."""

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from rowloom.runtime.gguf.tensor import Tensor

ABI_VERSION = 1
FEW_TOKENS = 16  # a step of up to so many tokens takes one set of kernels, and a larger step another


class Weights(ctypes.Structure):
    """rowloom_weights. It does not keep the tensor's bytes alive."""

    _fields_ = (
        ("type", c_int32),
        ("data", c_void_p),
        ("rows", c_int64),
        ("cols", c_int64),
        ("row_stride", c_size_t),
    )

    @classmethod
    def of(cls, tensor: Tensor) -> "Weights":
        return cls(tensor.type.id, tensor.data.ctypes.data, tensor.rows, tensor.cols, 0)


_SHARE = (c_int32, c_int32)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "status_message": (c_char_p, c_int32),
    "target": (c_char_p,),
    "missing_feature": (c_char_p,),
    "row_size": (c_size_t, c_int32, c_int64),
    "fastest_layout": (c_int32, c_int32, c_int64, c_int64),
    "repack": (c_int32, c_void_p, c_int32, c_void_p, c_size_t, *_SHARE),
    "dequantize": (c_int32, c_void_p, c_void_p, c_size_t, *_SHARE),
    "scratch_size": (c_size_t, c_int32, c_int64, c_int64),
    "activations_size": (c_size_t, c_int32, c_int64, c_int64),
    "kv_page_positions": (c_int32,),
    "kv_page_size": (c_size_t, c_int32, c_int32),
    "kv_page_copy": (None, c_int32, c_int32, c_void_p, c_void_p, c_int32),
    "pool_bytes": (c_size_t, c_int32),
    "pool_set": (None, c_void_p, c_int32, c_void_p, c_size_t),
    "pool_serve": (None, c_void_p, c_int32),
    "pool_dismiss": (None, c_void_p),
    "run_step": (None, c_void_p, c_void_p),
    "step_workspace": (None, c_void_p, c_int64, c_void_p),
    "pool_repack": (None, c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int64),
    "pool_matmul": (None, c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p),
}


def declare(library: ctypes.CDLL) -> None:
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"rowloom_{name}")
        function.restype, function.argtypes = result, arguments
