"""Llama 2 and 3, Mistral and SmolLM: pre-norm attention and SwiGLU. Mixtral has experts for the latter."""

from rowloom.runtime.native.operations import Epilogue
from rowloom.runtime.nn.hyperparameters import MAX_WIDTH
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> None:
    rope = net.rope(Pairing.ADJACENT)
    x = net.embed()
    for layer in net.layers():
        layer.add(x, layer.attention(layer.norm("attn_norm", x), rope))
        if net.sizes.raw("expert_count"):
            layer.add_experts(layer.norm("ffn_norm", x), net.sizes.count("feed_forward_length", MAX_WIDTH))
        else:
            layer.add(x, layer.feed_forward(layer.norm("ffn_norm", x), Epilogue.SILU_GATE))
    net.logits(net.norm("output_norm", x))
