"""The delta rule and the convolution inside a host that has the adapter: ggml_recurrent.py LIBRARY"""

import sys

import numpy as np
from ggml_calls import Context, Ggml, assert_close

from recurrent_reference import causal_convolution, delta_inputs, delta_rule

random = np.random.default_rng(0)


def floats(*shape):
    return random.normal(size=shape).astype("f")


def counts_snapshots():
    """Whether the host takes a count of snapshots. All versions accept heads of one element."""
    sources = [context.put(floats(1)) for _ in range(6)]
    return ggml.call("nelements", context.gated_delta_net(*sources, 2)) == 3


def check_delta_rule(tokens, size=32, snapshots=1, taken=True):
    heads, sequences = 4, [delta_inputs(tokens, 2, 4, size, size, seed=seed) for seed in range(2)]
    states = floats(2, heads, size, size)
    sources = {name: context.put(np.stack([each[name] for each in sequences])) for name in sequences[0]}
    swapped = context.put(np.stack([each["v"].swapaxes(0, 1) for each in sequences]))
    sources["v"] = context.permute(swapped, 0, 2, 1, 3)
    state = context.put(states if counts_snapshots() else states.reshape(2, 1, -1))
    node = context.gated_delta_net(*sources.values(), state, snapshots)
    y, after = np.split(context.compute(node), [2 * tokens * heads * size])
    assert ggml.was_taken(node) == taken

    for index, inputs in enumerate(sequences):
        for back in reversed(range(min(snapshots, tokens))):
            some = {name: values[: tokens - back] for name, values in inputs.items()}
            exact_y, exact_state = delta_rule(**some, state=states[index], scale=size**-0.5)
            assert_close(after.reshape(snapshots, 2, -1)[back, index], exact_state, 1e-5)
        assert_close(y.reshape(2, -1)[index], exact_y, 1e-5)


def check_state_in_the_cache(tokens, source, destination, read_again=False):
    """As llama.cpp does it: a row of the cache is fetched, goes through the rule, and is stored."""
    heads, size = 4, 32
    inputs, states = delta_inputs(tokens, 2, heads, size, size, seed=0), floats(3, heads * size * size)
    row, y_bytes, cache = states[0].nbytes, 4 * tokens * heads * size, context.put(states)
    fetched = context.get_rows(cache, context.put(np.array([source], "i")))
    shape = (size, size, heads, 1) if counts_snapshots() else (states.shape[1], 1, 1, 1)
    node = context.gated_delta_net(*map(context.put, inputs.values()), context.reshape_4d(fetched, *shape), 1)
    new_state = context.view_1d(node, states.shape[1], y_bytes)
    store = context.cpy(new_state, context.view_1d(cache, states.shape[1], destination * row))
    y = context.cont(context.view_1d(node, y_bytes // 4, 0))
    context.compute(store, y, *[context.sqr(fetched)] * read_again)

    assert (context.read(fetched) == states[source]).all() == read_again, "copied only if something needs it"
    exact_y, exact_state = delta_rule(
        **inputs, state=states[source].reshape(heads, size, size), scale=size**-0.5
    )
    states[destination] = exact_state.ravel()
    assert_close(context.read(y), exact_y, 1e-5)
    assert_close(context.read(cache), states, 1e-5)


def check_convolution(tokens, taps, channels, taken=True):
    x, before, weights = floats(2, tokens, channels), floats(2, taps - 1, channels), floats(taps, channels)
    joined = context.concat(context.put(before.swapaxes(1, 2)), context.transpose(context.put(x)), 0)
    node = context.ssm_conv(joined, context.put(weights.T))
    exact = np.stack([causal_convolution(x[index], weights, before[index]) for index in range(2)])
    assert_close(context.compute(node), exact, 1e-6)
    assert (context.read(joined) == np.hstack([before, x]).swapaxes(1, 2).ravel()).all()
    assert ggml.was_taken(joined) == ggml.was_taken(node) == taken


if __name__ == "__main__":
    ggml = Ggml(sys.argv[1])
    context = Context(ggml)
    for tokens in (1, 16, 37):
        check_delta_rule(tokens)
        if counts_snapshots():
            check_delta_rule(tokens, size=64, snapshots=3)
        check_state_in_the_cache(tokens, source=1, destination=1)
    check_state_in_the_cache(1, source=2, destination=0)
    check_state_in_the_cache(1, source=1, destination=1, read_again=True)
    check_delta_rule(5, size=16, taken=False)
    check_convolution(12, 3, 64)
    check_convolution(150, 4, 210)
    check_convolution(1, 4, 64, taken=False)
