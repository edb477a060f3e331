"""A replacement for torch.nn.Linear. It needs the `torch` extra, and nothing else in rowloom imports it."""

import ctypes
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import gguf
import numpy as np
import torch

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import TensorType, tensor_type
from rowloom.runtime.memory import HUGE_PAGE, reserve
from rowloom.runtime.native import abi
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.pytorch.packed_state import saved_layouts, unpack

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
        self._plain_type = tensor_type(weight.type.base or weight.type)
        # Whether rounding `self.weight` gives these weights again. If not, the state holds their bytes too.
        self._rounds_back = self._plain_type.name in FLOATS
        self._transposed = False
        self.bias = bias
        self._weights = ctypes.byref(abi.Weights.of(self.matrix))
        self._product = ctypes.CFUNCTYPE(
            c_size_t, c_void_p, c_int32, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_size_t
        )(("rowloom_openmp_matmul", kernels.library))

    @classmethod
    def from_torch(cls, kernels: Kernels, layer: torch.nn.Module, format: str = "BF16") -> "Linear":
        """From a torch.nn.Linear, or from the Conv1D of Transformers."""
        result = cls(kernels, _rounded(_matrix_of(layer), _convertible(format)), layer.bias)
        result._rounds_back, result._transposed = True, _is_conv1d(layer)
        return result

    @property
    def weight(self) -> torch.Tensor:
        """A float32 copy in the shape that the replaced layer had, for code that reads a layer's weights."""
        return self._dequantized().T if self._transposed else self._dequantized()

    def _dequantized(self) -> torch.Tensor:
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
        return f"{self.in_features}, {self.out_features}, {self._plain_type.name}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Save what the replaced layer would, so that a model without rowloom can load it."""
        name = self._plain_type.name
        destination[f"{prefix}weight"] = self.weight.to(FLOATS.get(name, torch.float32)).contiguous()
        if not self._rounds_back:
            plain = self.kernels.repack(self.matrix, self._plain_type)
            destination[prefix + name] = torch.from_numpy(plain.data)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        weight = rest.pop(f"{prefix}weight", None)
        layout = next((name for name in saved_layouts(self._plain_type) if prefix + name in rest), None)
        try:
            if layout:
                self._load_packed(rest.pop(prefix + layout), layout, weight)
            elif weight is not None:
                self._load_floats(weight)
            else:
                missing_keys.append(f"{prefix}weight")
        except RowloomError as error:
            error_msgs.append(f"{prefix}weight: {error}")
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_packed(self, data: torch.Tensor, layout: str, weight: torch.Tensor | None) -> None:
        saved = Tensor(data.cpu().contiguous().numpy(), self._plain_type, self.out_features, self.in_features)
        plain = unpack(self.kernels, saved, layout)
        if weight is not None:
            decoded = torch.from_numpy(self.kernels.dequantize(plain, torch.get_num_threads()))
            if not torch.equal(decoded.to(weight.dtype), self._as_matrix(weight)):  # edited since saved
                return self._load_floats(weight)
        self._overwrite(plain, rounds_back=plain.format in FLOATS)

    def _load_floats(self, weight: torch.Tensor) -> None:
        self._overwrite(
            _rounded(self._as_matrix(weight), _convertible(self._plain_type.name)), rounds_back=True
        )

    def _as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        shape = (
            [self.in_features, self.out_features]
            if self._transposed
            else [self.out_features, self.in_features]
        )
        if list(weight.shape) != shape:
            raise RowloomError(f"the state has the shape {list(weight.shape)}, and the layer {shape}")
        return weight.detach().cpu().T if self._transposed else weight.detach().cpu()

    def _overwrite(self, plain: Tensor, rounds_back: bool) -> None:
        self.kernels.repack(plain, self.matrix.type, self.matrix.data, torch.get_num_threads())
        self._rounds_back = rounds_back


class _Product(torch.autograd.Function):
    """Lets gradients pass through a layer to what comes before it."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, layer: Linear) -> torch.Tensor:
        context.layer = layer
        return layer._multiply(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.layer._dequantized(), None


def replace_linears(
    model: torch.nn.Module, kernels: Kernels, format: str = "BF16", skip: Collection[str] = ()
) -> list[str]:
    """Replace each torch.nn.Linear, and Conv1D of Transformers, that suits the format; return their names.

    `skip` names layers to leave, in full or by their last part, such as "lm_head".
    """
    kind = _convertible(format)
    left: Counter[str] = Counter()
    places: dict[int, list[str]] = defaultdict(list)  # a model may use one layer in several places
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, torch.nn.Linear | Linear) or _is_conv1d(layer):
            if reason := _why_left(name, layer, kind, skip):
                left[reason] += 1
            else:
                places[id(layer)].append(name)
    if not places:
        reasons = ", ".join(f"{count} {reason}" for reason, count in left.items())
        warnings.warn(f"no layer was replaced: {reasons or 'the model has no linear layer'}", stacklevel=2)
    for names in places.values():
        replacement = Linear.from_torch(kernels, model.get_submodule(names[0]), format)
        for name in names:
            model.set_submodule(name, replacement)
    return [name for names in places.values() for name in names]


def _why_left(name: str, layer: torch.nn.Module, kind: TensorType, skip: Collection[str]) -> str:
    if isinstance(layer, Linear):
        return "already replaced"
    if not name:
        return "being the model itself (use Linear.from_torch)"
    if name in skip or name.rpartition(".")[2] in skip:
        return "skipped"
    if type(layer) is not torch.nn.Linear and not _is_conv1d(layer):
        return f"of the subclass {type(layer).__name__}"  # which may compute something else
    if not layer.weight.is_cpu:
        return "not on the CPU"
    return "" if kind.holds(*_matrix_of(layer).shape) else f"of a shape that {kind.name} cannot hold"


def _is_conv1d(layer: torch.nn.Module) -> bool:
    """GPT-2's linear layer, which stores its weights transposed. Transformers need not be installed."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _matrix_of(layer: torch.nn.Module) -> torch.Tensor:
    """[outputs, inputs]."""
    return layer.weight.detach().T if _is_conv1d(layer) else layer.weight.detach()


def _rounded(matrix: torch.Tensor, kind: TensorType) -> Tensor:
    rows, cols = matrix.shape
    if not kind.holds(rows, cols):
        raise RowloomError(f"{kind.name} cannot hold rows of {cols} weights; use BF16 for this layer")
    if kind.name in FLOATS:
        data = matrix.to(FLOATS[kind.name]).contiguous().view(torch.uint8).numpy()
    else:
        data = gguf.quants.quantize(matrix.float().contiguous().numpy(), gguf.GGMLQuantizationType[kind.name])
    return Tensor(np.ascontiguousarray(data), kind, rows, cols)


def _convertible(format: str) -> TensorType:
    if format.upper() not in (*FLOATS, *QUANTISED):
        raise RowloomError(
            f"a layer cannot be converted to {format}; choose from {', '.join((*FLOATS, *QUANTISED))}, "
            "or give Linear a tensor from a GGUF file"
        )
    return tensor_type(format)
