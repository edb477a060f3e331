"""Llama 2 and 3, Mistral and SmolLM: pre-norm attention and SwiGLU. Mixtral has experts for the latter."""

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    rope = net.rope(Pairing.ADJACENT)
    x = net.embed()
    for layer in net.layers():
        x = x + layer.attention(layer.norm("attn_norm", x), rope)
        h = layer.norm("ffn_norm", x)
        if net.sizes.raw("expert_count"):
            x = x + layer.experts(h, *layer.route(h), rows=layer.feed_forward_width)
        else:
            x = x + layer.feed_forward(h)
    return net.logits(net.norm("output_norm", x))
