"""The gated delta rule and the causal convolution in float64, token by token."""

import numpy as np


def delta_inputs(tokens, key_heads=2, value_heads=4, key_size=48, value_size=64, decay=0.3, seed=0):
    """Seeded q, k, v, log_decay and beta. Keys have length 1, and a common part, as a model's do."""
    random = np.random.default_rng(seed)
    q, k = random.normal(0.4, 1, (2, tokens, key_heads, key_size))
    inputs = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": random.normal(size=(tokens, value_heads, value_size)),
        "log_decay": -random.exponential(decay, (tokens, value_heads, 1)),
        "beta": random.uniform(0, 1, (tokens, value_heads, 1)),
    }
    return {name: values.astype(np.float32) for name, values in inputs.items()}


def delta_rule(q, k, v, log_decay, beta, state=None, scale=1.0, epsilon=None):
    """The results, and the last state [value head, value channel, key channel]."""
    q, k = (np.tile(x.astype(float), (1, v.shape[1] // x.shape[1], 1)) for x in (q, k))
    if epsilon is not None:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon) for x in (q, k))
    state = np.zeros((*v.shape[1:], k.shape[2])) if state is None else state.astype(float)
    y, decay = np.empty(v.shape), np.exp(log_decay.astype(float))
    for t in range(len(v)):
        state *= decay[t, :, :, None]
        update = beta[t, :, :, None] * (v[t, :, :, None] - state @ k[t, :, :, None])
        state += update * k[t, :, None, :]
        y[t] = scale * (state @ q[t, :, :, None])[..., 0]
    return y, state


def causal_convolution(x, weights, before):
    """`weights` are [tap, channel], and `before` holds the inputs that precede `x`."""
    padded = np.concatenate([before, x]).astype(float)
    return sum(padded[tap : tap + len(x)] * weights[tap] for tap in range(len(weights)))
