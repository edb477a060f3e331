"""Gemma 3's text model: five local layers to each global one, norms around each sublayer, and GeGLU."""

from rowloom.runtime.native.operations import Epilogue
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing, plain_rope

LAYERS_OF_27B = 62  # it scales its queries by width / heads, and no key says so


def describe(net: Network) -> None:
    sizes = net.sizes
    scale = (sizes.width / sizes.heads if sizes.layers == LAYERS_OF_27B else sizes.head_size) ** -0.5
    global_rope = net.rope(Pairing.HALVES)
    local_rope = plain_rope(sizes, Pairing.HALVES, "rope.freq_base_swa")

    x = net.embed(scale=sizes.width**0.5)
    for layer, window in zip(net.layers(), sizes.windows(period=6), strict=True):
        rope = local_rope if window else global_rope
        attended = layer.attention(
            layer.norm("attn_norm", x), rope, head_norms=True, window=window, scale=scale
        )
        layer.add(x, attended, norm="post_attention_norm")
        layer.add(x, layer.feed_forward(layer.norm("ffn_norm", x), Epilogue.GELU_GATE), norm="post_ffw_norm")
    net.logits(net.norm("output_norm", x), cap=sizes.number("final_logit_softcapping", 0, 1e6, 0.0))
