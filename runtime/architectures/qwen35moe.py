"""Qwen3.5's mixture of experts, in which every token also goes through one shared expert."""

from rowloom.runtime.architectures import qwen35
from rowloom.runtime.nn.functional import swiglu
from rowloom.runtime.nn.graph import Value, apply
from rowloom.runtime.nn.hyperparameters import MAX_EXPERTS, MAX_WIDTH
from rowloom.runtime.nn.layer import Layer
from rowloom.runtime.nn.network import Network


def describe(net: Network) -> Value:
    return qwen35.describe(net, _experts)


def _experts(layer: Layer, x: Value) -> Value:
    def width(key: str) -> int:
        return layer.sizes.count(key, MAX_WIDTH, default=0, minimum=0, layer=layer.index)

    used = layer.sizes.count("expert_used_count", MAX_EXPERTS)
    rows = width("expert_feed_forward_length") or layer.feed_forward_width // used
    ids, shares = layer.route(x)
    share = apply("sigmoid", layer.linear("ffn_gate_inp_shexp", x, 1))
    shared = layer.feed_forward(
        x, lambda gate, up: swiglu(gate, up) * share, width("expert_shared_feed_forward_length"), "_shexp"
    )
    return shared + layer.experts(x, ids, shares, rows)
