"""A replacement for torch.nn.Linear. It needs the `torch` extra, and nothing else in rowloom imports it."""

import ctypes
import threading
from collections.abc import Collection
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import gguf
import numpy as np
import torch

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.memory import HUGE_PAGE, reserve
from rowloom.runtime.native import abi
from rowloom.runtime.native.kernels import Kernels

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTISED = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4")
# Starts a region on PyTorch's own threads. None in a build without OpenMP.
PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


class _Work(threading.local):
    """Memory that all layers share, for each thread that calls them."""

    address = size = 0

    def grow(self, size: int) -> None:
        self._memory = reserve(size, "activations", "use fewer tokens", huge_pages=size >= HUGE_PAGE)
        self.address, self.size = self._memory.ctypes.data, size


_work = _Work()


class Linear(torch.nn.Module):
    """y = x w^T + bias on the CPU, in the dtype of x. The weights are copied, and are not trained."""

    def __init__(self, kernels: Kernels, weight: Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        size = weight.data.size
        room = reserve(size, "a layer", "use a smaller format", huge_pages=size >= HUGE_PAGE)
        self.kernels = kernels
        self.matrix = kernels.repack(weight, kernels.fastest_layout(weight), room, torch.get_num_threads())
        self.out_features, self.in_features = weight.rows, weight.cols
        # The same bytes, for state_dict. Under this name, those of another layout cannot be loaded.
        self.register_buffer(self.matrix.format, torch.from_numpy(self.matrix.data))
        self.bias = bias
        self._weights = ctypes.byref(abi.Weights.of(self.matrix))
        self._product = ctypes.CFUNCTYPE(
            c_size_t, c_void_p, c_int32, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_size_t
        )(("rowloom_openmp_matmul", kernels.library))

    @classmethod
    def from_torch(cls, kernels: Kernels, layer: torch.nn.Linear, format: str = "BF16") -> "Linear":
        name, weight = _known(format), layer.weight.detach()
        rows, cols = weight.shape
        if not tensor_type(name).holds(rows, cols):
            raise RowloomError(f"{name} cannot hold rows of {cols} weights; use BF16 for this layer")
        if name in FLOATS:
            data = weight.to(FLOATS[name]).contiguous().view(torch.uint8).numpy()
        else:
            data = gguf.quants.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[name])
        return cls(kernels, Tensor(np.ascontiguousarray(data), name, rows, cols), layer.bias)

    @property
    def weight(self) -> torch.Tensor:
        """A float32 copy, for code that reads a layer's weights."""
        return torch.from_numpy(self.kernels.dequantize(self.matrix, torch.get_num_threads()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = _Product.apply(x, self) if x.requires_grad and torch.is_grad_enabled() else self._multiply(x)
        if self.bias is not None:
            y = y + self.bias
        return y if x.dtype is torch.float32 else y.to(x.dtype)

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        shape, threads = x.shape, torch.get_num_threads()
        if shape[-1:] != (self.in_features,) or not x.is_cpu or not x.is_floating_point():
            raise RowloomError(
                f"{self} takes floats on the CPU shaped [..., {self.in_features}], "
                f"not {x.dtype} {list(shape)} on {x.device}"
            )
        floats = (x if x.dtype is torch.float32 else x.float()).contiguous()
        if PARALLEL is None:
            return torch.from_numpy(self.kernels.matmul(self.matrix, floats.detach(), threads))
        y = floats.new_empty((*shape[:-1], self.out_features))
        operands = self._weights, floats.data_ptr(), x.numel() // self.in_features, y.data_ptr()
        while needed := self._product(PARALLEL, threads, *operands, _work.address, _work.size):
            _work.grow(needed)
        return y

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.matrix.format}"


class _Product(torch.autograd.Function):
    """Lets gradients pass through a layer to what comes before it."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: Linear) -> torch.Tensor:
        context.layer = layer
        return layer._multiply(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer.weight, None


def replace_linears(
    model: torch.nn.Module, kernels: Kernels, format: str = "BF16", skip: Collection[str] = ()
) -> list[str]:
    """Replace each torch.nn.Linear whose shape suits the format, and return their names.

    `skip` names layers to leave, in full or by their last part, such as "lm_head".
    """
    kind = tensor_type(_known(format))
    names = [
        name
        for name, layer in model.named_modules()
        if name
        and type(layer) is torch.nn.Linear
        and layer.weight.is_cpu
        and kind.holds(*layer.weight.shape)
        and name not in skip
        and name.rpartition(".")[2] not in skip
    ]
    for name in names:
        model.set_submodule(name, Linear.from_torch(kernels, model.get_submodule(name), format))
    return names


def _known(format: str) -> str:
    if format.upper() not in (*FLOATS, *QUANTISED):
        raise RowloomError(
            f"a layer cannot be converted to {format}; choose from {', '.join((*FLOATS, *QUANTISED))}, "
            "or give Linear a tensor from a GGUF file"
        )
    return format.upper()
