"""Sampling noise that is a function of the seed, the position and the token."""

import hashlib

import numpy as np
from numpy.typing import NDArray

# SplitMix64's constants. Its n-th number needs no earlier one, so only the candidates' noise is computed.
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
SPARE_BITS = np.uint64(12)  # beyond the 52 that leave room for a half in a float64


def gumbel_noise(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """A standard Gumbel variate for each token."""
    stream = hashlib.blake2b(b"%x %x" % (seed, position), digest_size=8).digest()
    bits = tokens.astype(np.uint64) * INCREMENT
    bits += np.uint64(int.from_bytes(stream))
    for shift, factor in ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    uniform = ((bits >> SPARE_BITS) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))
