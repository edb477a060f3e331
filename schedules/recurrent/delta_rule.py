"""The gated delta rule. For each token, a head's state S, a matrix [key channel][value channel], does

    S = exp(log_decay) * S;  update = beta * (value - key . S);  S += outer(key, update);  y = query . S

Value channels never meet, so the kernels take a strip of them. The recurrent form follows these lines. The
chunked form finds all updates of a chunk from the state before it, and then changes the state once.

`vectors` holds a chunk's keys and then its queries. An overlap is the dot product of one of them with a key.
"""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from rowloom.schedules.microkernel.prefetch import prefetch_lines, prefetching
from rowloom.schedules.recurrent.product import product
from rowloom.schedules.recurrent.sizes import CHUNK, KEY_STRIDE, STRIP
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.functions import at_least, exp, named
from rowloom.schedules.tir.lowering import Kernel, Loop, Stage, View
from rowloom.schedules.tir.vector_loops import Reductions, elementwise, scalar, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr

_ZERO = tirx.const(0, "float32")
_LEAST_LOG_DECAY = -30.0  # what is left below it is lost in rounding, and would lead to slow subnormals
_KEYS = View("vectors", 0, (KEY_STRIDE, 1))
_QUERIES = View("vectors", CHUNK * KEY_STRIDE, (KEY_STRIDE, 1))


def delta_rule_kernels(target: Target) -> list[Kernel]:
    return [
        _normalize(target),
        _decays(),
        _read(target),
        _write(target),
        _overlaps(target),
        _coefficients(),
        _chunk(target),
    ]


def _decay(log_decay: Expr) -> Expr:
    return named(
        log_decay, lambda x: tirx.Select(x < _LEAST_LOG_DECAY, _ZERO, exp(at_least(x, _LEAST_LOG_DECAY)))
    )


def _matrix(name: str, rows: Expr, columns: int) -> Any:
    return te.placeholder((rows, columns), "float32", name)


def _rows(name: str, rows: Expr, columns: int, element: Callable[[Expr, Expr], Expr], **views: View) -> Stage:
    """`name[row, column] = element(row, column)`, a whole row at a time."""
    sch = schedule_of(te.compute((rows, columns), lambda row, column: element(row, column), name))
    sch.vectorize(sch.get_loops(name)[-1])
    return Stage(sch.mod["main"], views)


def _normalize(target: Target) -> Kernel:
    """y = factor * x / sqrt(x . x + epsilon)"""
    n, reductions = te.var("n", "int32"), Reductions()
    x, epsilon, factor = vector("x", n), te.var("epsilon", "float32"), te.var("factor", "float32")
    square = reductions.total(lambda i: x(i) * x(i), n, [16])
    scale = vector("scale", 1)
    stages = [
        reductions.stage(scalar("scale", factor / te.sqrt(square + epsilon))),
        *elementwise(lambda i: x(i) * scale(0), n, [target.lanes]),
    ]
    parameters = "const float *x, float epsilon, float factor, float *y, int32_t n"
    return Kernel("delta_normalize", parameters, stages, scalars={"scale": "float32"})


# ---- The recurrent form ----


def _decays() -> Kernel:
    log_decays = vector("log_decays", CHUNK)
    stages = elementwise(lambda token: _decay(log_decays(token)), CHUNK, [CHUNK], to="decays")
    return Kernel("delta_decays", "const float *log_decays, float *decays", stages)


def _read(target: Target) -> Kernel:
    """A token's update and result, both from the state before it. `vectors` points at its key."""
    key_size = te.var("key_size", "int32")
    decay, beta, overlap = (te.var(name, "float32") for name in ("decay", "beta", "overlap"))
    recalled, value, update = _matrix("recalled", 2, STRIP), vector("value", STRIP), vector("update", STRIP)
    key_and_query = View("vectors", 0, (CHUNK * KEY_STRIDE, 1))
    stages = [
        product(target, (2, key_size, STRIP), key_and_query, "state", View("recalled"), prefetches=True),
        *elementwise(lambda i: (recalled(0, i) * -decay + value(i)) * beta, STRIP, [STRIP], to="update"),
        *elementwise(lambda i: update(i) * overlap + recalled(1, i) * decay, STRIP, [STRIP]),
    ]
    parameters = (
        "const float *state, const float *vectors, const float *value, float decay, float beta, "
        "float overlap, float *recalled, float *update, float *y, int32_t key_size, "
        "int64_t prefetch_address, int64_t prefetch_stride"
    )
    return Kernel("delta_read", parameters, stages)


def _write(target: Target) -> Kernel:
    """The state after a token. It may take the place of the one before."""
    key_size, decay = te.var("key_size", "int32"), te.var("decay", "float32")
    state, key, update = _matrix("state", key_size, STRIP), vector("key", key_size), vector("update", STRIP)
    held = te.compute((STRIP,), lambda i: update(i), "held")
    sch = schedule_of(te.compute(state.shape, lambda k, i: held(i) * key(k) + state(k, i) * decay, "next"))
    sch.set_scope("held", 0, "local")
    for block in ("held", "next"):
        sch.vectorize(sch.get_loops(block)[-1])
    parameters = (
        "const float *state, const float *key, const float *update, float decay, float *next, "
        "int32_t key_size, int64_t prefetch_address, int64_t prefetch_stride"
    )
    row = sch.get(sch.get_loops("next")[0]).loop_var
    function = prefetching(target, sch.mod["main"], row, prefetch_lines(row, 1))
    return Kernel("delta_write", parameters, [Stage(function)], aliased=True)


# ---- The chunked form ----


def _overlaps(target: Target) -> Kernel:
    """[key or query][earlier token]. `transposed_keys` is [key channel][token]."""
    shape = (2 * CHUNK, te.var("key_size", "int32"), CHUNK)
    stage = product(target, shape, _KEYS, "transposed_keys", View("overlaps"))
    parameters = "const float *vectors, const float *transposed_keys, float *overlaps, int32_t key_size"
    return Kernel("delta_overlaps", parameters, [stage])


def _coefficients() -> Kernel:
    """What a head's decays and betas make of the overlaps.

    - `between[token, earlier]` is the decay after one token up to another, and `from_start[token]` that of
      the state before the chunk. Each has its own sum of logarithms: a difference of running sums would
      lose its precision after one strong decay.
    - `corrections[token, earlier]` is how much of an earlier update enters a token's update.
    - `attention[token, earlier]` is how much of it enters the token's result.
    """
    log_decays, betas = vector("log_decays", CHUNK), vector("betas", CHUNK)
    between, overlaps = _matrix("between", CHUNK, CHUNK), _matrix("overlaps", 2 * CHUNK, CHUNK)

    def decay_between(last: Expr, earlier: Expr) -> Expr:
        terms = [
            tirx.Select(te.all(earlier < each, last >= each), log_decays(each), _ZERO)
            for each in range(CHUNK)
        ]
        return _decay(sum(terms[1:], terms[0]))

    def attention(token: Expr, earlier: Expr) -> Expr:
        return tirx.Select(
            earlier <= token, overlaps(CHUNK + token, earlier) * between(token, earlier), _ZERO
        )

    stages = [
        *elementwise(lambda token: decay_between(token, -1), CHUNK, [CHUNK], to="from_start"),
        _rows("between", CHUNK, CHUNK, decay_between),
        _rows("corrections", CHUNK, CHUNK, lambda t, s: overlaps(t, s) * between(t, s) * -betas(t)),
        _rows("attention", CHUNK, CHUNK, attention),
    ]
    parameters = (
        "const float *overlaps, const float *log_decays, const float *betas, float *from_start, "
        "float *between, float *corrections, float *attention"
    )
    return Kernel("delta_coefficients", parameters, stages)


def _chunk(target: Target) -> Kernel:
    """A chunk's results, and the state after it, which may take the place of the one before.

    The tokens' values come in `updates`, which then holds their updates. A short chunk is padded with zeros.
    """
    key_size, token = te.var("key_size", "int32"), te.var("token", "int32")
    betas, from_start = vector("betas", CHUNK), vector("from_start", CHUNK)
    between, state = _matrix("between", CHUNK, CHUNK), _matrix("state", key_size, STRIP)
    updates, y = _matrix("updates", CHUNK, STRIP), _matrix("y", CHUNK, STRIP)
    last, by_state = CHUNK - 1, (CHUNK, key_size, STRIP)

    def against_first_state(dot: Expr, t: Expr, i: Expr) -> Expr:
        return (dot * -from_start(t) + updates(t, i)) * betas(t)

    # The corrections are a triangular system, which is solved one token after another.
    substitution = product(
        target,
        (1, token, STRIP),
        View("corrections", token * CHUNK, (CHUNK, 1)),
        "updates",
        View("updates", token * STRIP),
        lambda dot, _, i: dot + updates(token, i),
        even_steps=False,
    )
    stages: list[Stage | Loop] = [
        product(target, by_state, _KEYS, "state", View("updates"), against_first_state),
        Loop("token", "tokens", [substitution]),
        product(target, by_state, _QUERIES, "state", View("y")),
        product(
            target,
            (CHUNK, CHUNK, STRIP),
            View("attention"),
            "updates",
            View("y"),
            lambda dot, t, i: y(t, i) * from_start(t) + dot,
        ),
        _rows(
            "decayed", CHUNK, STRIP, lambda t, i: updates(t, i) * between(last, t), decayed=View("updates")
        ),
        product(
            target,
            (key_size, CHUNK, STRIP),
            View("transposed_keys"),
            "updates",
            View("next"),
            lambda dot, k, i: state(k, i) * from_start(last) + dot,
        ),
    ]
    parameters = (
        "const float *state, const float *vectors, const float *transposed_keys, const float *betas, "
        "const float *from_start, const float *between, const float *corrections, const float *attention, "
        "float *updates, float *y, float *next, int32_t tokens, int32_t key_size"
    )
    return Kernel("delta_chunk", parameters, stages, aliased=True)
