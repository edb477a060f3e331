"""A replacement for torch.nn.Linear. It needs the `torch` extra, and nothing else in rowloom imports it."""

from collections.abc import Collection
from typing import Any

import gguf
import numpy as np
import torch

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.kernels import Kernels
from rowloom.runtime.memory import HUGE_PAGE, reserve
from rowloom.runtime.tensor import Tensor
from rowloom.runtime.tensor_types import tensor_type

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTISED = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4")


class Linear(torch.nn.Module):
    """y = x w^T + bias on the CPU, in the dtype of x. The weights are copied, and are not trained."""

    def __init__(self, kernels: Kernels, weight: Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        size = weight.data.size
        room = reserve(size, "a layer", "use a smaller format", huge_pages=size >= HUGE_PAGE)
        self.kernels = kernels
        self.matrix = kernels.repack(weight, kernels.fastest_layout(weight), room, torch.get_num_threads())
        self.out_features, self.in_features = weight.rows, weight.cols
        self.register_buffer("packed", torch.from_numpy(self.matrix.data))  # the same bytes, for state_dict
        self.bias = bias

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
        floats = (x if x.dtype is torch.float32 else x.float()).numpy(force=True)
        return torch.from_numpy(self.kernels.matmul(self.matrix, floats, torch.get_num_threads()))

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
