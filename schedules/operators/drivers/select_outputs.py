"""Copies the rows of the tokens that get logits, so that they follow one another."""

from rowloom.schedules.operators.declaration import HISTORY, OUTPUT, Operator

select_outputs = Operator("select_outputs", {"x": HISTORY, "y": OUTPUT})
