"""gpt-oss: attention with sinks, a short window in every other layer, and experts with a clamped SwiGLU."""

from rowloom.runtime.nn.functional import clamped_swiglu
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import MAX_WIDTH
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    expert_width = net.sizes.count("expert_feed_forward_length", MAX_WIDTH)
    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer, window in zip(net.layers(), net.sizes.windows(period=2), strict=True):
        sinks = layer.array("attn_sinks", layer.heads.count)
        x = x + layer.attention(layer.norm("attn_norm", x), rope, window=window, sinks=sinks)
        h = layer.norm("post_attention_norm", x)
        x = x + layer.experts(h, *layer.route(h), rows=expert_width, gate=clamped_swiglu)
    return net.logits(net.norm("output_norm", x))
