"""Phi-3 and Phi-4: Llama's block with stacked matrices, LongRoPE, and in some a partial rotation."""

from rowloom.runtime.native.operations import Epilogue
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> None:
    # Converters have written wrong windows into these files, so llama.cpp attends to the whole context.
    net.sizes.ignore("attention.sliding_window")

    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer in net.layers():
        layer.add(x, layer.attention(layer.norm("attn_norm", x), rope))
        layer.add(x, layer.feed_forward(layer.norm("ffn_norm", x), Epilogue.SILU_GATE, stacked=True))
    net.logits(net.norm("output_norm", x))
