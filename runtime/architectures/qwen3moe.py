"""Qwen3's mixture of experts: each token goes through a few of many small feed-forward networks."""

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import MAX_EXPERTS, MAX_WIDTH
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing


def describe(net: Network) -> Value:
    sizes = net.sizes
    expert_width = sizes.count("expert_feed_forward_length", MAX_WIDTH, default=0, minimum=0) or (
        sizes.count("feed_forward_length", MAX_WIDTH) // sizes.count("expert_used_count", MAX_EXPERTS)
    )

    rope = net.rope(Pairing.HALVES)
    x = net.embed()
    for layer in net.layers():
        x = x + layer.attention(layer.norm("attn_norm", x), rope, head_norms=True)
        h = layer.norm("ffn_norm", x)
        x = x + layer.experts(h, *layer.route(h), rows=expert_width)
    return net.logits(net.norm("output_norm", x))
