"""Some matrices times one input, with an optional RMS norm before them and an epilogue after."""

from rowloom.schedules.operators.declaration import (
    FLOAT,
    FLOATS,
    INPUT,
    INT32,
    OUTPUT,
    SIZE,
    WEIGHTS,
    Operator,
)

MOST_PRODUCTS = 4

project = Operator(
    "project",
    {
        "x": INPUT,
        "norm": FLOATS,
        "epsilon": FLOAT,
        "gated": INT32,  # the operator of the kind `gate` makes one result of two products
        "gate": INT32,
        "accumulate": INT32,  # results are added to y
        "count": INT32,
        "w": WEIGHTS.array(MOST_PRODUCTS),
        "bias": FLOATS.array(MOST_PRODUCTS),
        "y": OUTPUT.array(MOST_PRODUCTS),
        # With experts, `w` is the first one's. A token's results for its `ids` lie end to end in `y`, and
        # `x` holds either one input for all of them, or one for each. A bias has a row for each expert.
        "experts": INT32,
        "ids": INPUT,
        "expert_stride": SIZE.array(MOST_PRODUCTS),
    },
)
