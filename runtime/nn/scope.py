"""The smallest parts of a model. Each checks its tensors against the shapes that it expects."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import TensorType
from rowloom.runtime.nn.graph import Graph, Value, apply
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.weights import WeightStore


class Scope:
    """The tensors under one prefix. Names are GGUF's own, without ".weight" unless a part says otherwise."""

    def __init__(self, sizes: Hyperparameters, weights: WeightStore, graph: Graph, prefix: str = "") -> None:
        self.sizes = sizes
        self.weights = weights
        self.graph = graph
        self.prefix = prefix

    def has(self, name: str, suffix: str = "weight") -> bool:
        return f"{self.prefix}{name}.{suffix}" in self.weights

    def array(self, name: str, *shape: int, suffix: str = "weight") -> NDArray[np.float32]:
        """A small tensor's values, end to end. The shape is GGUF's, with the fastest axis first."""
        return self.weights.vector(f"{self.prefix}{name}.{suffix}", *shape)

    def vector(self, name: str, size: int, suffix: str = "weight") -> Value:
        """The same row for every token."""
        return self.graph.constant(self.array(name, size, suffix=suffix))

    def norm(self, name: str, x: Value) -> Value:
        """The RMS norm of `x`, or of each of its groups."""
        return self.normalize(x, self.vector(name, x.width))

    def normalize(self, x: Value, weight: Value) -> Value:
        return apply("rms_norm", x, weight, self.sizes.epsilon)

    def linear(self, name: str, x: Value, rows: int, scaled: bool = True) -> Value:
        """A matrix times `x`, with the bias that the file may have, and its tensor scale if `scaled`."""
        return self.linears(name, x, [rows], scaled)[0]

    def linears(self, name: str, x: Value, rows: Sequence[int], scaled: bool = True) -> list[Value]:
        """The same for a tensor that stacks several matrices, with so many rows each."""
        x = x.flat()
        matrices = self.weights.matrices(f"{self.prefix}{name}.weight", rows, x.width)
        bias = self.array(name, sum(rows), suffix="bias") if self.has(name, "bias") else None
        scales = self.tensor_scales(name, matrices[0].type, 1, bias) if scaled else None
        products = [
            self.multiply(matrix, x, None if bias is None else bias[sum(rows[:i]) :])
            for i, matrix in enumerate(matrices)
        ]
        return products if scales is None else [product * float(scales[0]) for product in products]

    def tensor_scales(
        self, name: str, kind: TensorType, matrices: int, bias: NDArray[np.float32] | None
    ) -> NDArray[np.float32] | None:
        """A factor for each matrix of a tensor, if its type has one or the file does, as for NVFP4.

        The caller applies it to a product that already has its `bias`, which is therefore divided by it here.
        """
        # That one is for hardware that rounds activations to four bits too.
        self.weights.ignore(f"{self.prefix}{name}.input_scale")
        scales = np.full(matrices, kind.product_gain, np.float32)
        if self.has(name, "scale"):
            scales *= self.weights.vector(f"{self.prefix}{name}.scale", matrices, positive=bias is not None)
        if (scales == 1).all():
            return None
        if bias is not None:
            bias /= scales.repeat(bias.size // matrices)
        return scales

    def multiply(self, matrix: Tensor, x: Value, bias: NDArray[np.float32] | None = None) -> Value:
        return self.graph.call(
            "project", matrix.rows, x=x, count=1, w=[matrix], bias=[bias], expert_stride=[0]
        )
