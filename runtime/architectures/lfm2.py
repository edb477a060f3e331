"""LFM2: most blocks mix tokens with a short gated convolution, and the others with attention."""

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import MAX_HEADS
from rowloom.runtime.nn.layer import Layer
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.recurrent import short_convolution
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    rope, window = net.rope(Pairing.HALVES), net.sizes.window()
    kv_heads = net.sizes.by_layer("attention.head_count_kv", MAX_HEADS, minimum=0)
    x = net.embed()
    for layer, attends in zip(net.layers(), kv_heads, strict=True):
        h = layer.norm("attn_norm", x)
        if attends:
            x = x + layer.attention(h, rope, head_norms=True, window=window)
        else:
            x = x + _gated_convolution(layer, h)
        x = x + layer.feed_forward(layer.norm("ffn_norm", x))
    return net.logits(net.norm("token_embd_norm", x))  # the last norm, whatever its name says


def _gated_convolution(layer: Layer, x: Value) -> Value:
    gate_in, gate_out, h = layer.linears("shortconv.in_proj", x, [x.width] * 3)
    h = short_convolution(layer, "shortconv.conv", gate_in * h, "shortconv.l_cache")
    return layer.linear("shortconv.out_proj", gate_out * h, x.width)
