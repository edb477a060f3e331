"""What a mix's rules need to know of a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rowloom.codegen.files.metadata import ARCHITECTURE, Metadata
from rowloom.codegen.files.roles import holds_experts
from rowloom.codegen.files.stream import TensorStream

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Site:
    """Where in a model a tensor is: the `index`th of `count` that have its job."""

    model: "ModelOutline"
    tensor: TensorStream
    index: int
    count: int


class ModelOutline:
    """`guided` says that there is an importance matrix."""

    def __init__(self, tensors: Sequence[TensorStream], metadata: Metadata, guided: bool = False) -> None:
        self.tensors, self.guided, self._metadata = tensors, guided, metadata
        self.architecture = str(metadata.get(ARCHITECTURE, ""))
        self.tied = all(tensor.name != OUTPUT for tensor in tensors)
        self.experts = max((tensor.matrices for tensor in tensors if holds_experts(tensor)), default=1)
        self.layers = self._count("block_count") or 1 + max(map(_layer, tensors), default=0)
        heads = self._count("attention.head_count")
        value_heads = self._count("attention.head_count_kv", heads)
        self.heads_per_value = heads // value_heads if value_heads else 0
        self._orders: dict[str, dict[str, int]] = {}

    @property
    def is_70b(self) -> bool:
        """As llama.cpp tells that size."""
        has_that_size = self.architecture in ("llama", "qwen2", "deci", "olmo")
        return has_that_size and self.layers == 80 and self.heads_per_value > 1

    def role_name(self, tensor: TensorStream) -> str:
        return OUTPUT if self.tied and tensor.name == EMBEDDING else tensor.name

    def site(self, tensor: TensorStream, pattern: str) -> Site:
        """Among the tensors whose names match. Feed-forward matrices are counted against all layers."""
        if pattern not in self._orders:
            alike = [other for other in self.tensors if re.search(pattern, self.role_name(other))]
            matrices = [other for other in alike if other.name.endswith("weight")]
            in_order = sorted(matrices, key=lambda other: (_layer(other), other.name))
            self._orders[pattern] = {other.name: index for index, other in enumerate(in_order)}
        order = self._orders[pattern]
        if ".ffn_" not in tensor.name:
            return Site(self, tensor, order[tensor.name], len(order))
        return Site(self, tensor, _layer(tensor) if self.experts > 1 else order[tensor.name], self.layers)

    def _count(self, key: str, default: int = 0) -> int:
        """Of the first layer, if each has its own."""
        values = np.ravel(self._metadata.get(f"{self.architecture}.{key}", []))
        return int(values[0]) if values.size and values.dtype.kind in "iu" else default


def _layer(tensor: TensorStream) -> int:
    found = re.match(r"blk\.(\d{1,9})\.", tensor.name)
    return int(found[1]) if found else -1
