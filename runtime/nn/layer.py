"""One block of a model, with the sublayers that most architectures share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rowloom.runtime.nn.attention import attend
from rowloom.runtime.nn.functional import swiglu, take
from rowloom.runtime.nn.graph import Value, apply
from rowloom.runtime.nn.hyperparameters import MAX_EXPERTS, MAX_WIDTH, Heads
from rowloom.runtime.nn.rope import Rope
from rowloom.runtime.nn.scope import Scope

Gate = Callable[[Value, Value], Value]


class Layer(Scope):
    def __init__(self, model: Scope, index: int) -> None:
        super().__init__(model.sizes, model.weights, model.graph, f"blk.{index}.")
        self.index = index

    @property
    def heads(self) -> Heads:
        return self.sizes.heads_of(self.index)

    def attention(self, x: Value, rope: Rope | None, **options: Any) -> Value:
        """Grouped-query attention between its projections. The options are those of `attend`."""
        attended = attend(self, self.heads, *self.qkv(x, self.heads), rope, **options)
        return self.linear("attn_output", attended, x.width)

    def qkv(self, x: Value, heads: Heads) -> tuple[Value, Value, Value]:
        """Queries, keys and values, from one stacked matrix or from three."""
        q_rows, kv_rows = heads.count * heads.size, heads.kv_count * heads.size
        if self.has("attn_qkv"):
            q, k, v = self.linears("attn_qkv", x, [q_rows, kv_rows, kv_rows])
            return q, k, v
        return (
            self.linear("attn_q", x, q_rows),
            self.linear("attn_k", x, kv_rows),
            self.linear("attn_v", x, kv_rows),
        )

    def feed_forward(self, x: Value, gate: Gate = swiglu, rows: int = 0, suffix: str = "") -> Value:
        """down(gate(ffn_gate x, ffn_up x)). `suffix` ends the tensors' names, as "_shexp" does."""
        rows = rows or self.feed_forward_width
        hidden = gate(self.linear(f"ffn_gate{suffix}", x, rows), self.linear(f"ffn_up{suffix}", x, rows))
        return self.linear(f"ffn_down{suffix}", hidden, x.width)

    @property
    def feed_forward_width(self) -> int:
        return self.sizes.count("feed_forward_length", MAX_WIDTH, layer=self.index)

    @property
    def expert_count(self) -> int:
        return self.sizes.count("expert_count", MAX_EXPERTS)

    def route(self, x: Value) -> tuple[Value, Value]:
        """The ids of each token's best experts, and their shares: the softmax of those experts' scores."""
        scores = self.linear("ffn_gate_inp", x, self.expert_count, scaled=False)
        ids = apply("top_k", scores, width=self.sizes.count("expert_used_count", self.expert_count))
        return ids, apply("softmax", take(scores, ids))

    def experts(self, x: Value, ids: Value, shares: Value, rows: int, gate: Gate = swiglu) -> Value:
        """The weighted sum of some experts' feed-forward networks, whose hidden width is `rows`."""
        if self.has("ffn_gate_up_exps"):
            gates, ups = self._scaled_expert_linears("ffn_gate_up_exps", x, ids, [rows, rows])
        else:
            (gates,) = self._scaled_expert_linears("ffn_gate_exps", x, ids, [rows])
            (ups,) = self._scaled_expert_linears("ffn_up_exps", x, ids, [rows])
        (results,), scales = self._expert_linears("ffn_down_exps", gate(gates, ups), ids, [x.width], rows)
        shares = shares * scales if scales else shares
        zeros = self.graph.constant(np.zeros(x.width, np.float32))
        return apply("weighted_sum", zeros, results, shares)

    def _scaled_expert_linears(self, name: str, x: Value, ids: Value, rows: list[int]) -> list[Value]:
        products, scales = self._expert_linears(name, x, ids, rows, x.width)
        if not scales:
            return products
        return [
            (y.grouped(width) * scales.grouped(1)).flat() for y, width in zip(products, rows, strict=True)
        ]

    def _expert_linears(
        self, name: str, x: Value, ids: Value, rows: list[int], cols: int
    ) -> tuple[list[Value], Value | None]:
        """The products, and the chosen experts' tensor scales that they still lack."""
        experts = self.expert_count
        self.graph.batch_invariant = False  # an expert's kernel depends on how many tokens chose it
        matrices = self.weights.experts(f"{self.prefix}{name}.weight", experts, rows, cols)
        stride = sum(matrix.data.size for matrix in matrices)
        bias = None
        if len(rows) == 1 and self.has(name, "bias"):
            bias = self.array(name, rows[0], experts, suffix="bias")
        scales = self.tensor_scales(name, matrices[0].type, experts, bias)
        settings = {"experts": experts, "count": 1, "bias": [bias], "expert_stride": [stride]}
        products = [
            self.graph.call("project", ids.width * w.rows, x=x, ids=ids, w=[w], **settings) for w in matrices
        ]
        return products, None if scales is None else take(self.graph.constant(scales), ids)
