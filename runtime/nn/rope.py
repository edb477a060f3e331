"""Rotary position embeddings: the angle of each pair of elements, under each scaling."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.header import DAMAGED
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.weights import WeightStore

SCALINGS = ("none", "linear", "yarn", "longrope")
YARN_TURNS = (32, 1)  # over the original context: faster pairs are kept, slower ones interpolated


class Pairing(IntEnum):
    """Which two elements of a head turn together."""

    ADJACENT = 0
    HALVES = 1


@dataclass(frozen=True, eq=False)
class Rope:
    pairing: Pairing
    frequencies: NDArray[np.float64]  # radians per position, for each pair
    magnitude: float

    def fill(self, table: NDArray[np.float32], position: int) -> None:
        """Write [positions][cosines, sines][pairs], from `position` on."""
        angles = np.outer(np.arange(position, position + len(table)), self.frequencies)
        table[:, 0] = self.magnitude * np.cos(angles)
        table[:, 1] = self.magnitude * np.sin(angles)


def scaled_rope(sizes: Hyperparameters, weights: WeightStore, pairing: Pairing) -> Rope:
    """The RoPE that the file describes."""
    scaling = sizes.text("rope.scaling.type", "linear")
    if scaling not in SCALINGS:
        raise sizes.unsupported("rope.scaling.type")
    factor = sizes.number("rope.scaling.factor", 0, 1e6, sizes.number("rope.scale_linear", 0, 1e6, 0.0))
    factor = factor if factor and scaling != "none" else 1.0
    original = sizes.count("rope.scaling.original_context_length", (1 << 32) - 1, 0, minimum=0)
    original = original or sizes.trained_context

    plain = plain_rope(sizes, pairing, "rope.freq_base")
    pairs, magnitude = len(plain.frequencies), plain.magnitude
    interpolated = np.ones(pairs)
    if scaling == "yarn":
        interpolated = _yarn_ramp(pairs, _base(sizes, "rope.freq_base"), original)
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    frequencies = plain.frequencies * (1 - interpolated + interpolated / factor)
    return Rope(pairing, frequencies / _divisors(sizes, weights, pairs, original), magnitude)


def plain_rope(sizes: Hyperparameters, pairing: Pairing, base_key: str) -> Rope:
    """RoPE with positions as they are."""
    rotary = sizes.count("rope.dimension_count", sizes.head_size, sizes.head_size)
    if rotary % 2:
        raise sizes.error("rope.dimension_count", f"is {rotary}, which is odd; {DAMAGED}")
    frequencies = _base(sizes, base_key) ** (-np.arange(0, rotary, 2, dtype=np.float64) / rotary)
    return Rope(pairing, frequencies, sizes.number("rope.scaling.attn_factor", 0, 1e3, 1.0))


def _base(sizes: Hyperparameters, key: str) -> float:
    return sizes.number(key, 1.001, 1e30, 10000.0)


def _yarn_ramp(pairs: int, base: float, original: int) -> NDArray[np.float64]:
    fast, slow = (pairs * math.log(original / (turns * math.tau), base) for turns in YARN_TURNS)
    low, high = max(0, math.floor(fast)), min(2 * pairs - 1, math.ceil(slow))
    return np.clip((np.arange(pairs, dtype=np.float64) - low) / max(0.001, high - low), 0, 1)


def _divisors(sizes: Hyperparameters, weights: WeightStore, pairs: int, original: int) -> NDArray[np.float32]:
    """Llama 3 stores a divisor for each pair. LongRoPE stores two sets, and the context's size picks one."""
    if "rope_freqs.weight" in weights:
        return weights.vector("rope_freqs.weight", pairs, positive=True)
    if "rope_factors_long.weight" not in weights:
        return np.ones(pairs, np.float32)
    long, short = (
        weights.vector(f"rope_factors_{name}.weight", pairs, positive=True) for name in ("long", "short")
    )
    return long if sizes.context > original else short
