"""Rotary position embeddings: the angle of each pair of elements, under each scaling."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.header import DAMAGED
from rowloom.runtime.nn.hyperparameters import MAX_COUNT, Hyperparameters
from rowloom.runtime.nn.weights import WeightStore

SCALINGS = ("none", "linear", "yarn", "longrope")


class Pairing(IntEnum):
    """Which two elements of a head turn together."""

    ADJACENT = 0
    HALVES = 1


@dataclass(frozen=True, eq=False)
class Rope:
    pairing: Pairing
    frequencies: NDArray[np.float64]  # radians per position, for each pair
    magnitude: float
    # LongRoPE turns every position of a sequence by other frequencies once it is longer than the original.
    original_length: int = 0
    long_frequencies: NDArray[np.float64] | None = None

    @property
    def rotary(self) -> int:
        """How many leading elements of a head turn."""
        return 2 * len(self.frequencies)

    def table(self, positions: NDArray[np.float64], long: bool) -> NDArray[np.float64]:
        """For each position, every pair's cosine and then every pair's sine."""
        frequencies = self.frequencies
        if long and self.long_frequencies is not None:
            frequencies = self.long_frequencies
        angles = positions[:, None] * frequencies
        return np.hstack((self.magnitude * np.cos(angles), self.magnitude * np.sin(angles)))


def scaled_rope(sizes: Hyperparameters, weights: WeightStore, pairing: Pairing) -> Rope:
    """The RoPE that the file describes."""
    scaling = sizes.text("rope.scaling.type", "linear")
    if scaling not in SCALINGS:
        raise sizes.unsupported("rope.scaling.type")
    factor = sizes.number("rope.scaling.factor", 0, 1e6, sizes.number("rope.scale_linear", 0, 1e6, 0.0))
    factor = factor if factor and scaling != "none" else 1.0

    plain = plain_rope(sizes, pairing)
    pairs, magnitude = len(plain.frequencies), plain.magnitude
    interpolated = np.ones(pairs)
    ramp, yarn_magnitude = _yarn_ramp(sizes, pairs), _yarn_magnitude(sizes, factor)
    if scaling == "yarn":
        interpolated, magnitude = ramp, magnitude * yarn_magnitude
    else:
        sizes.ignore("rope.scaling.yarn_ext_factor")  # files without YaRN may have 0 there
    frequencies = plain.frequencies * (1 - interpolated + interpolated / factor)

    def divided(name: str) -> NDArray[np.float64]:
        return frequencies / weights.vector(f"{name}.weight", pairs, positive=True)

    if "rope_freqs.weight" in weights:  # Llama 3's scaling, or the pairs that Gemma 4 leaves still
        return Rope(pairing, divided("rope_freqs"), magnitude)
    if "rope_factors_long.weight" in weights:
        short, long = divided("rope_factors_short"), divided("rope_factors_long")
        return Rope(pairing, short, magnitude, original_length(sizes), long)
    return Rope(pairing, frequencies, magnitude)


def plain_rope(sizes: Hyperparameters, pairing: Pairing, suffix: str = "", head_size: int = 0) -> Rope:
    """RoPE with positions as they are. With the suffix "_swa", it is that of the sliding-window layers."""
    head_size = head_size or sizes.head_size
    key = f"rope.dimension_count{suffix}"
    if sizes.raw(key) is None and head_size == sizes.head_size:
        key = "rope.dimension_count"
    rotary = sizes.count(key, head_size, head_size)
    if rotary % 2:
        raise sizes.error(key, f"is {rotary}, which is odd; {DAMAGED}")
    frequencies = _base(sizes, suffix) ** (-np.arange(0, rotary, 2, dtype=np.float64) / rotary)
    return Rope(pairing, frequencies, sizes.number("rope.scaling.attn_factor", 0, 1e3, 1.0))


def original_length(sizes: Hyperparameters) -> int:
    """The context before any scaling."""
    original = sizes.count("rope.scaling.original_context_length", MAX_COUNT, 0, minimum=0)
    return original or sizes.count("context_length", MAX_COUNT)


def _base(sizes: Hyperparameters, suffix: str = "") -> float:
    return sizes.number(f"rope.freq_base{suffix}", 1.001, 1e30, 10000.0)


def _yarn_ramp(sizes: Hyperparameters, pairs: int) -> NDArray[np.float64]:
    """How far each pair is interpolated: 0 if it turns often within the original context, 1 if seldom."""

    def pair_that_turns(key: str, default: float) -> float:
        turns = sizes.number(f"rope.scaling.{key}", 1e-6, 1e6, default)
        return pairs * math.log(original_length(sizes) / (turns * math.tau), _base(sizes))

    low, high = pair_that_turns("yarn_beta_fast", 32.0), pair_that_turns("yarn_beta_slow", 1.0)
    if sizes.flag("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(2 * pairs - 1, high)
    return np.clip((np.arange(pairs, dtype=np.float64) - low) / max(0.001, high - low), 0, 1)


def _yarn_magnitude(sizes: Hyperparameters, factor: float) -> float:
    # Converters write two settings to this key. One is the magnitude itself, which YaRN never puts under 1.
    # The other is vLLM's correction, as in DeepSeek-R1-0528-Qwen3-8B: transformers and llama.cpp ignore it.
    stated = sizes.number("rope.scaling.yarn_attn_factor", 0, 1e3, 1.0)
    damping = sizes.number("rope.scaling.yarn_log_multiplier", 0, 1e3, 0.0)
    growth = 0.1 * math.log(max(factor, 1))
    return stated if stated > 1 else (1 + growth) / (1 + damping * growth)
