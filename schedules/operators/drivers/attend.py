"""Causal attention over a KV cache. templates/attention/attention.h.j2 explains the arguments."""

from rowloom.schedules.operators.declaration import (
    FLOAT,
    FLOATS,
    HISTORY,
    INPUT,
    INT32,
    MEMORY,
    OUTPUT,
    SIZE,
    Operator,
)

attend = Operator(
    "attend",
    {
        **dict.fromkeys(("heads", "kv_heads", "head_size", "rotary", "style", "window"), INT32),
        "normalize_values": INT32,
        "scale": FLOAT,
        "soft_cap": FLOAT,
        "epsilon": FLOAT,
        "q_norm": FLOATS,
        "k_norm": FLOATS,
        "sinks": FLOATS,
        "cache": MEMORY,
        "page_offset": SIZE,
        "q": INPUT,
        "k": HISTORY,
        "v": HISTORY,
        "angles": HISTORY,
        "query_factors": HISTORY,
        "y": OUTPUT,
    },
)
