"""Two rows end to end."""

from rowloom.schedules.operators.token_kernels import Loops, Table, per_token


@per_token
def concatenate(loops: Loops, first: Table, second: Table) -> None:
    loops.store_part(0, first.shape[0], lambda i: first(i))
    loops.store_part(first.shape[0], second.shape[0], lambda i: second(i))
