"""Causal attention over a KV cache. templates/attention/attention.h.j2 explains the arguments."""

from rowloom.schedules.operators.declaration import (
    FLOAT,
    FLOATS,
    HISTORY,
    INPUT,
    INT32,
    MEMORY,
    OUTPUT,
    Operator,
)

attend = Operator(
    "attend",
    {
        **dict.fromkeys(("heads", "kv_heads", "head_size", "rotary", "style", "window"), INT32),
        "scale": FLOAT,
        "epsilon": FLOAT,
        "q_norm": FLOATS,
        "k_norm": FLOATS,
        "cache": MEMORY,
        "q": INPUT,
        "k": HISTORY,
        "v": HISTORY,
        "angles": HISTORY,
        "y": OUTPUT,
    },
)
