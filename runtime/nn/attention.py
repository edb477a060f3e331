"""Attention over a sequence's KV cache."""

from functools import partial

from rowloom.runtime.native.kv_cache import KvCache
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.hyperparameters import Heads
from rowloom.runtime.nn.rope import Rope
from rowloom.runtime.nn.scope import Scope


def attend(
    layer: Scope,
    heads: Heads,
    q: Value,
    k: Value,
    v: Value,
    rope: Rope | None,
    head_norms: bool = False,
    window: int = 0,
    scale: float = 0.0,
) -> Value:
    """Store the keys and values, and attend causally.

    `head_norms` puts an RMS norm on each query and key before RoPE. `scale` multiplies the scores, in place
    of one over the root of the head size.
    """
    graph = layer.graph
    if rope and rope.original_length:
        graph.turning_length = rope.original_length
    return graph.call(
        "attend",
        q.size,
        q=q,
        k=k,
        v=v,
        cache=graph.memory(layer.prefix, partial(KvCache, graph.library, heads.kv_count, heads.size)),
        heads=heads.count,
        kv_heads=heads.kv_count,
        head_size=heads.size,
        angles=graph.by_position(rope.table, rope.rotary) if rope else None,
        rotary=rope.rotary if rope else 0,
        style=rope.pairing if rope else 0,
        window=window,
        scale=scale or heads.size**-0.5,
        epsilon=layer.sizes.epsilon,
        q_norm=layer.array("attn_q_norm", heads.size) if head_norms else None,
        k_norm=layer.array("attn_k_norm", heads.size) if head_norms else None,
    )
