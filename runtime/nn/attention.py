"""Attention over a sequence's KV cache."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.native.kv_cache import KvCache, KvLayout
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import Heads
from rowloom.runtime.nn.rope import Rope
from rowloom.runtime.nn.scope import Scope


def attend(
    layer: Scope,
    heads: Heads,
    q: Value,
    k: Value | None,
    v: Value | None,
    rope: Rope | None,
    head_norms: bool = False,
    window: int = 0,
    scale: float = 0.0,
    *,
    soft_cap: float = 0.0,
    sinks: NDArray[np.float32] | None = None,
    normalize_values: bool = False,
    query_factors: Value | None = None,
    cache_of: Scope | None = None,
) -> Value:
    """Store the keys and values, and attend causally.

    - `head_norms` puts an RMS norm on each query and key before RoPE.
    - `scale` multiplies the scores, in place of one over the root of the head size.
    - `soft_cap` turns each score into `soft_cap * tanh(score / soft_cap)`.
    - `sinks` has a score for each head, which joins its softmax and has no value.
    - `normalize_values` puts an RMS norm without weights on each value.
    - `query_factors` has one column, which multiplies each token's queries.
    - `cache_of` is an earlier layer whose keys and values this one reads, in place of `k` and `v`.
    """
    graph = layer.graph
    if rope and rope.original_length:
        graph.turning_length = rope.original_length
    layout = graph.kv_layouts.setdefault(window, KvLayout(graph.library, window))
    if cache_of is None:
        layout.add_layer(layer.prefix, heads.kv_count, heads.size)
    return graph.call(
        "attend",
        q.size,
        q=q,
        k=k,
        v=v,
        cache=graph.memory(layout, partial(KvCache, layout)),
        page_offset=layout.offset_of((cache_of or layer).prefix, heads.kv_count, heads.size),
        heads=heads.count,
        kv_heads=heads.kv_count,
        head_size=heads.size,
        angles=graph.by_position(rope.table, rope.rotary) if rope else None,
        rotary=rope.rotary if rope else 0,
        style=rope.pairing if rope else 0,
        window=window,
        scale=scale or heads.size**-0.5,
        soft_cap=soft_cap,
        sinks=sinks,
        normalize_values=normalize_values,
        query_factors=query_factors,
        epsilon=layer.sizes.epsilon,
        q_norm=layer.array("attn_q_norm", heads.size) if head_norms else None,
        k_norm=layer.array("attn_k_norm", heads.size) if head_norms and cache_of is None else None,
    )
