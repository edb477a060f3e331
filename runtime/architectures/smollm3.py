"""SmolLM3: Llama's block, with no RoPE in every fourth layer."""

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    rope = net.rope(Pairing.ADJACENT)
    x = net.embed()
    for layer, turns in zip(net.layers(), net.sizes.pattern("attention.rope_pattern", period=4), strict=True):
        x = x + layer.attention(layer.norm("attn_norm", x), rope if turns else None)
        x = x + layer.feed_forward(layer.norm("ffn_norm", x))
    return net.logits(net.norm("output_norm", x))
