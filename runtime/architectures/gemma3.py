"""Gemma 3's text model: five local layers to each global one, norms around each sublayer, and GeGLU."""

from rowloom.runtime.nn.functional import geglu, soft_cap
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing, plain_rope

LAYERS_OF_27B = 62  # it scales its queries by width / heads, and no key says so


def describe(net: Network) -> Value:
    sizes = net.sizes
    scale = (sizes.width / sizes.heads if sizes.layers == LAYERS_OF_27B else sizes.head_size) ** -0.5
    global_rope, local_rope = net.rope(Pairing.HALVES), plain_rope(sizes, Pairing.HALVES, "_swa")

    x = net.embed() * sizes.width**0.5
    for layer, window in zip(net.layers(), sizes.windows(period=6), strict=True):
        rope = local_rope if window else global_rope
        h = layer.attention(layer.norm("attn_norm", x), rope, head_norms=True, window=window, scale=scale)
        x = x + layer.norm("post_attention_norm", h)
        h = layer.feed_forward(layer.norm("ffn_norm", x), geglu)
        x = x + layer.norm("post_ffw_norm", h)
    logits = net.logits(net.norm("output_norm", x))
    return soft_cap(logits, sizes.number("final_logit_softcapping", 0, 1e6, 0.0))
