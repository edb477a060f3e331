"""Load a kernel library and run GGUF models with it."""

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.kernels import Kernels
from rowloom.runtime.model import Model
from rowloom.runtime.tensor import Tensor

__all__ = ["Kernels", "Model", "RowloomError", "Tensor"]
