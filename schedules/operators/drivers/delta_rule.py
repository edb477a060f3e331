"""The gated delta rule, with L2 norms on its queries and keys. templates/api/rowloom.h.j2 defines it."""

from rowloom.schedules.operators.declaration import FLOAT, INPUT, INT32, MEMORY, OUTPUT, SIZE, Operator

delta_rule = Operator(
    "delta_rule",
    {
        **dict.fromkeys(("key_heads", "value_heads", "key_size", "value_size"), INT32),
        "scale": FLOAT,
        "epsilon": FLOAT,
        "memory": MEMORY,
        "state_offset": SIZE,
        "log_offset": SIZE,
        **dict.fromkeys(("q", "k", "v", "log_decay", "beta"), INPUT),
        "y": OUTPUT,
    },
    every_token=True,
)
