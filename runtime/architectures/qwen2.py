"""Qwen2 and Qwen2.5: Llama's block, with biases on the queries, keys and values."""

from rowloom.runtime.network import Network
from rowloom.runtime.operations import Finish
from rowloom.runtime.rope import Pairing


def describe(net: Network) -> None:
    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer in net.layers():
        layer.add(x, layer.attention(layer.norm("attn_norm", x), rope))
        layer.add(x, layer.feed_forward(layer.norm("ffn_norm", x), Finish.SILU_GATE))
    net.logits(net.norm("output_norm", x))
