"""A row times a number that differs from token to token."""

from rowloom.schedules.operators.token_kernels import Loops, Row, Table, per_token


@per_token
def scale_by(loops: Loops, x: Row, factor: Table) -> None:
    loops.store(lambda i: x(i) * factor(0))
