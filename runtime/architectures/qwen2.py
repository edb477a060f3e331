"""Qwen2 and Qwen2.5: Llama's block, with biases on the queries, keys and values."""

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    net.sizes.ignore("use_parallel_residual")  # set in early files, and never true of the model

    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer in net.layers():
        x = x + layer.attention(layer.norm("attn_norm", x), rope)
        x = x + layer.feed_forward(layer.norm("ffn_norm", x))
    return net.logits(net.norm("output_norm", x))
