"""Attention in NumPy's float64, and inputs with outliers."""

import numpy as np

TOLERANCE = 2e-3  # of a head's length; rounding the result alone to bf16 would cost as much


def reference(q, k, v, bias, scale, soft_cap=0.0, sinks=None):
    """q, k and v are [token or position][head][element], and `bias` is [token][position]."""
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.astype(float).transpose(1, 0, 2) @ k.transpose(1, 2, 0) * scale
    if soft_cap:
        scores = soft_cap * np.tanh(scores / soft_cap)
    scores += bias
    sinks = np.full(len(scores), -1e300) if sinks is None else sinks.astype(float)
    peaks = np.maximum(scores.max(-1, keepdims=True), sinks[:, None, None])
    weights = np.exp(scores - peaks)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks[:, None, None] - peaks)
    return (weights @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def causal_bias(tokens, positions, window=0):
    """For the last tokens of a sequence."""
    age = np.arange(positions - tokens, positions)[:, None] - np.arange(positions)
    return np.where((age < 0) | (age >= (window or positions)), -np.inf, 0.0)


def assert_close(y, expected, tolerance=TOLERANCE):
    errors, lengths = (np.linalg.norm(x, axis=-1) for x in (y - expected, expected))
    assert (errors <= tolerance * lengths).all(), f"an error of {np.max(errors / (lengths + 1e-300))}"


def channel_factors(head_size, factor):
    """Multiplies three channels."""
    factors = np.ones(head_size, np.float32)
    factors[[3, 10, head_size - 1]] = factor
    return factors
