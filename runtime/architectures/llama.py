"""Llama 2 and 3, Mistral and SmolLM: pre-norm attention and SwiGLU. Mixtral has experts for the latter."""

from rowloom.runtime.hyperparameters import MAX_WIDTH
from rowloom.runtime.network import Network
from rowloom.runtime.operations import Finish
from rowloom.runtime.rope import Pairing


def describe(net: Network) -> None:
    rope = net.rope(Pairing.ADJACENT)
    x = net.embed()
    for layer in net.layers():
        layer.add(x, layer.attention(layer.norm("attn_norm", x), rope))
        if net.sizes.raw("expert_count"):
            layer.add_experts(layer.norm("ffn_norm", x), net.sizes.count("feed_forward_length", MAX_WIDTH))
        else:
            layer.add(x, layer.feed_forward(layer.norm("ffn_norm", x), Finish.SILU_GATE))
    net.logits(net.norm("output_norm", x))
