"""Load a kernel library and run GGUF models with it."""

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.model.model import Model
from rowloom.runtime.native.kernels import Kernels

__all__ = ["Kernels", "Model", "RowloomError", "Tensor"]
