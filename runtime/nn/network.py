"""The two ends of a model, and its list of layers."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.operators import Operators
from rowloom.runtime.nn.graph import Graph, Value, apply
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.layer import Layer
from rowloom.runtime.nn.prediction_head import PredictionHead
from rowloom.runtime.nn.recurrent import causal_convolution
from rowloom.runtime.nn.rope import Pairing, Rope, scaled_rope
from rowloom.runtime.nn.scope import Scope
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.tokenizer import MAX_VOCABULARY

EMBEDDINGS = "token_embd.weight"


class Network(Scope):
    """A decoder-only model, from tokens to logits."""

    def __init__(
        self, sizes: Hyperparameters, weights: WeightStore, kernels: Kernels, wants_head: bool = False
    ) -> None:
        super().__init__(sizes, weights, Graph(kernels.library, Operators(kernels.manifest)))
        self.vocabulary = weights.rows(EMBEDDINGS, MAX_VOCABULARY)
        self.ids = self.graph.input(1)  # int32
        self.wants_head = wants_head  # if the file has one
        self.head: PredictionHead | None = None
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
        if self._tied:
            return self.multiply(self._tied, x) * self._tied.type.product_gain
        return self.linear("output", x, self.vocabulary)

    def add_prediction_head(
        self, layer: Layer, embedded: Value, hidden: Value, block: Callable[[Value], Value]
    ) -> None:
        """`embedded` and `hidden` are the model's first and last rows. `block` has one attention."""
        nodes, width = self.graph.nodes, hidden.width
        if layer.has("nextn.embed_tokens"):
            embedded = self.look_up(f"{layer.prefix}nextn.embed_tokens", width)
        # As a convolution's state, the hidden state follows its sequence through batches, rewinds and forks.
        hidden_before = causal_convolution(hidden, np.array([[1], [0]], np.float32).repeat(width, axis=1))
        delay = nodes[-1]

        halves = layer.norm("nextn.enorm", embedded), layer.norm("nextn.hnorm", hidden_before)
        x = block(layer.linear("nextn.eh_proj", apply("concatenate", *halves, width=2 * width), width))
        own_norm, own_output = layer.has("nextn.shared_head_norm"), layer.has("nextn.shared_head_head")
        x = layer.norm("nextn.shared_head_norm", x) if own_norm else self.norm("output_norm", x)
        logits = layer.linear("nextn.shared_head_head", x, self.vocabulary) if own_output else self.logits(x)

        attention = next(node for node in reversed(nodes) if node.operator == "attend")
        without_queries = {name: value for name, value in attention.inputs.items() if name != "q"}
        nodes.append(replace(attention, inputs=without_queries, results=[self.graph.empty(1)]))
        self.head = PredictionHead(delay, nodes[-1], x, logits)
