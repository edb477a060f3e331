"""A short convolution over each channel's last few tokens. templates/api/rowloom.h.j2 defines it."""

from rowloom.schedules.operators.declaration import FLOATS, INPUT, INT32, MEMORY, OUTPUT, SIZE, Operator

causal_convolution = Operator(
    "causal_convolution",
    {
        "taps": INT32,
        "silu": INT32,
        "weights": FLOATS,
        "memory": MEMORY,
        "state_offset": SIZE,
        "log_offset": SIZE,
        "x": INPUT,
        "y": OUTPUT,
    },
    every_token=True,
)
