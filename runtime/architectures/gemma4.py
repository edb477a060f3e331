"""Gemma 4's text model: Gemma 3's block, with wider heads in its global layers.

The small models add an embedding for each layer, and their last layers keep no keys and values of their own.
The 26B has experts beside each feed-forward network.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rowloom.runtime.gguf.header import DAMAGED
from rowloom.runtime.nn.attention import attend
from rowloom.runtime.nn.functional import geglu, soft_cap
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import MAX_WIDTH
from rowloom.runtime.nn.layer import Layer
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.rope import Pairing, Rope, plain_rope

SHARED_LAYERS = "attention.shared_kv_layers"


def describe(net: Network) -> Value:
    sizes = net.sizes
    global_rope = net.rope(Pairing.HALVES)
    local_rope = plain_rope(sizes, Pairing.HALVES, "_swa", sizes.heads_of(0, "_swa").size)
    first_shared = sizes.layers - sizes.count(SHARED_LAYERS, sizes.layers, default=0, minimum=0)
    last_with_cache: dict[int, Layer] = {}  # for each window

    x = net.embed() * math.sqrt(sizes.width)
    embeddings = _layer_embeddings(net, x)
    for layer, window, embedding in zip(net.layers(), sizes.windows(period=6), embeddings, strict=True):
        if layer.index < first_shared:
            last_with_cache[window] = layer
        elif window not in last_with_cache:
            raise sizes.error(SHARED_LAYERS, f"leaves layer {layer.index} no cache to read; {DAMAGED}")
        rope = local_rope if window else global_rope
        h = _attention(layer, layer.norm("attn_norm", x), rope, window, last_with_cache[window])
        x = x + layer.norm("post_attention_norm", h)

        h = layer.feed_forward(layer.norm("ffn_norm", x), geglu)
        if layer.has("ffn_gate_inp"):
            h = layer.norm("post_ffw_norm_1", h) + layer.norm("post_ffw_norm_2", _experts(layer, x))
        x = x + layer.norm("post_ffw_norm", h)

        if embedding:
            h = geglu(layer.linear("inp_gate", x, embedding.width), embedding)
            x = x + layer.norm("post_norm", layer.linear("proj", h, x.width))
        if layer.has("layer_output_scale"):
            x = x * float(layer.array("layer_output_scale", 1)[0])
    logits = net.logits(net.norm("output_norm", x))
    return soft_cap(logits, sizes.number("final_logit_softcapping", 0, 1e6, 0.0))


def _layer_embeddings(net: Network, x: Value) -> Sequence[Value | None]:
    """What each layer sees of the token itself: a row of a table, plus a projection of its embedding."""
    layers = net.sizes.layers
    width = net.sizes.count("embedding_length_per_layer_input", MAX_WIDTH // layers, default=0, minimum=0)
    if not width:
        return [None] * layers
    projected = net.linear("per_layer_model_proj", x, layers * width)
    looked_up = net.look_up("per_layer_token_embd", layers * width)
    normed = net.norm("per_layer_proj_norm", projected.grouped(width) * x.width**-0.5)
    return ((normed + looked_up * math.sqrt(width)) * math.sqrt(0.5)).flat().split(*[width] * layers)


def _attention(layer: Layer, x: Value, rope: Rope, window: int, source: Layer) -> Value:
    """Over the keys and values of `source`, which may be the layer itself."""
    heads = layer.sizes.heads_of(layer.index, "_swa" if window else "")
    options: dict[str, Any] = {"head_norms": True, "normalize_values": True, "window": window, "scale": 1.0}
    if source is not layer:
        for name in ("attn_k", "attn_v", "attn_k_norm"):  # some files keep them
            layer.weights.ignore(f"{layer.prefix}{name}.weight")
        q = (
            layer.qkv(x, heads)[0]
            if layer.has("attn_qkv")
            else layer.linear("attn_q", x, heads.count * heads.size)
        )
        attended = attend(layer, heads, q, None, None, rope, cache_of=source, **options)
    elif layer.has("attn_v") or layer.has("attn_qkv"):
        attended = attend(layer, heads, *layer.qkv(x, heads), rope, **options)
    else:  # the values are the keys before their norm and RoPE
        q = layer.linear("attn_q", x, heads.count * heads.size)
        k = layer.linear("attn_k", x, heads.kv_count * heads.size)
        attended = attend(layer, heads, q, k, k, rope, **options)
    return layer.linear("attn_output", attended, x.width)


def _experts(layer: Layer, x: Value) -> Value:
    router_scale = layer.array("ffn_gate_inp", x.width, suffix="scale") * np.float32(x.width**-0.5)
    ids, shares = layer.route(layer.normalize(x, layer.graph.constant(router_scale)))
    rows = layer.sizes.count("expert_feed_forward_length", MAX_WIDTH, layer=layer.index)
    return layer.experts(layer.norm("pre_ffw_norm_2", x), ids, shares, rows, geglu)
