"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer in net.layers():
        x = x + layer.attention(layer.norm("attn_norm", x), rope, head_norms=True)
        x = x + layer.feed_forward(layer.norm("ffn_norm", x))
    return net.logits(net.norm("output_norm", x))
