"""The elements of a row that some indices name."""

from rowloom.schedules.operators.token_kernels import Indices, Loops, Table, per_token


@per_token
def take(loops: Loops, indices: Indices, values: Table) -> None:
    loops.store(lambda i: values(indices(i)))
