"""Qwen3: Qwen2 with a norm on each head's query and key, in place of the biases."""

from rowloom.runtime.native.operations import Epilogue
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> None:
    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer in net.layers():
        layer.add(x, layer.attention(layer.norm("attn_norm", x), rope, head_norms=True))
        layer.add(x, layer.feed_forward(layer.norm("ffn_norm", x), Epilogue.SILU_GATE))
    net.logits(net.norm("output_norm", x))
