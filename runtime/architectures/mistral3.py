"""Ministral 3 and Mistral Small 3: Llama's block, with attention that sharpens past the original context."""

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing, original_length


def describe(net: Network) -> Value:
    rope, query_factors = net.rope(Pairing.ADJACENT), _query_factors(net)
    x = net.embed()
    for layer in net.layers():
        x = x + layer.attention(layer.norm("attn_norm", x), rope, query_factors=query_factors)
        x = x + layer.feed_forward(layer.norm("ffn_norm", x))
    return net.logits(net.norm("output_norm", x))


def _query_factors(net: Network) -> Value | None:
    growth = net.sizes.number("attention.temperature_scale", 0, 1e3, 0.0)
    original = original_length(net.sizes)

    def factors(positions: NDArray[np.float64], turned: bool) -> NDArray[np.float64]:
        return 1 + growth * np.log1p(positions[:, None] // original)

    return net.graph.by_position(factors, 1) if growth else None
