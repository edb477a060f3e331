"""Phi-3 and Phi-4: Llama's block with stacked matrices, and in some LongRoPE or a sliding window."""

from rowloom.runtime.nn.functional import swiglu
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    rope, window = net.rope(Pairing.HALVES), net.sizes.window()
    x = net.embed()
    for layer in net.layers():
        x = x + layer.attention(layer.norm("attn_norm", x), rope, window=window)
        gate, up = layer.linears("ffn_up", layer.norm("ffn_norm", x), [layer.feed_forward_width] * 2)
        x = x + layer.linear("ffn_down", swiglu(gate, up), x.width)
    return net.logits(net.norm("output_norm", x))
