"""The two ends of a model, and its list of layers."""

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.operators import Operators
from rowloom.runtime.nn.graph import Graph, Value
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.layer import Layer
from rowloom.runtime.nn.rope import Pairing, Rope, scaled_rope
from rowloom.runtime.nn.scope import Scope
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.tokenizer import MAX_VOCABULARY

EMBEDDINGS = "token_embd.weight"


class Network(Scope):
    """A decoder-only model, from tokens to logits."""

    def __init__(self, sizes: Hyperparameters, weights: WeightStore, kernels: Kernels) -> None:
        super().__init__(sizes, weights, Graph(kernels.library, Operators(kernels.manifest)))
        self.vocabulary = weights.rows(EMBEDDINGS, MAX_VOCABULARY)
        self.ids = self.graph.input(1)  # int32
        self._tied: Tensor | None = None

    def rope(self, pairing: Pairing) -> Rope:
        return scaled_rope(self.sizes, self.weights, pairing)

    def embed(self) -> Value:
        if self.has("output"):
            return self.look_up("token_embd", self.sizes.width)
        self._tied = self.weights.matrices(EMBEDDINGS, [self.vocabulary], self.sizes.width)[0]
        return self.graph.call("look_up", self.sizes.width, ids=self.ids, table=self._tied)

    def look_up(self, name: str, width: int) -> Value:
        """Each token's row of a table."""
        table = self.weights.table(f"{name}.weight", self.vocabulary, width)
        return self.graph.call("look_up", width, ids=self.ids, table=table)

    def layers(self) -> list[Layer]:
        return [Layer(self, index) for index in range(self.sizes.layers)]

    def logits(self, x: Value) -> Value:
        return self.multiply(self._tied, x) if self._tied else self.linear("output", x, self.vocabulary)
