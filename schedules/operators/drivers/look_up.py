"""The row of an embedding table for each token's id."""

from rowloom.schedules.operators.declaration import INPUT, OUTPUT, WEIGHTS, Operator

look_up = Operator("look_up", {"ids": INPUT, "table": WEIGHTS, "y": OUTPUT})
