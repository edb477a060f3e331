"""start + the sum of some rows, which lie end to end in `parts`, each times its weight."""

from rowloom.schedules.operators.token_kernels import Loops, Row, Table, per_token


@per_token
def weighted_sum(loops: Loops, start: Row, parts: Table, weights: Table) -> None:
    loops.store(lambda i: start(i))
    total = loops.result()
    with loops.repeat(weights.shape[0]) as part:
        loops.store(lambda i: parts(part * loops.n + i) * weights(part) + total(i))
