"""Choose the next token from logits."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError

GROUPS = 2048
BLOCK = 512


@dataclass(frozen=True)
class Sampling:
    """llama.cpp's settings and defaults, in its order: penalty, top-k, top-p, min-p, temperature."""

    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int = 40  # 0 keeps all
    top_p: float = 0.95  # 1 keeps all
    min_p: float = 0.05  # 0 keeps all
    repeat_penalty: float = 1.0  # 1 is none
    repeat_last_n: int = 64  # how far back the penalty looks; -1 is the whole context
    seed: int | None = None  # None differs from run to run

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repeat_penalty", 1e-6 <= self.repeat_penalty <= 1e6, "from 1e-6 to 1e6"),
            ("repeat_last_n", self.repeat_last_n >= -1, "-1 or more"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
        ):
            if not valid:
                raise RowloomError(f"{name} is {getattr(self, name)}; it must be {expected}")


class Sampler:
    """Draws tokens by one `Sampling`, with a random sequence of its own."""

    def __init__(self, settings: Sampling) -> None:
        self.settings = settings
        self._random = np.random.default_rng(settings.seed)

    def sample(self, logits: NDArray[np.float32], history: Sequence[int] = ()) -> int:
        tokens, weights = self.candidates(logits, history)
        # A running sum over a whole vocabulary is slow: draw a block of it, then a token of that.
        start = BLOCK * self._draw(np.add.reduceat(weights, np.arange(0, weights.size, BLOCK)))
        return int(tokens[start + self._draw(weights[start : start + BLOCK])])

    def candidates(
        self, logits: NDArray[np.float32], history: Sequence[int] = ()
    ) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The tokens that can be drawn, and weights in proportion to their probabilities."""
        settings = self.settings
        logits = self._penalize(logits, history)
        best = logits.argmax()
        if not math.isfinite(logits[best]):
            raise RowloomError("the model's output is not finite; its weights are damaged, so get it again")
        if settings.temperature == 0:
            return np.array([best]), np.ones(1, np.float32)

        tokens = self._shortlist(logits, float(logits[best]))
        weights = (logits if tokens.size == logits.size else logits[tokens]) - logits[best]
        with np.errstate(over="ignore"):
            weights /= min(max(settings.temperature, 1e-30), 1e30)
        return tokens, np.exp(weights, out=weights)

    def _draw(self, weights: NDArray[np.float32]) -> int:
        cumulative = weights.cumsum(dtype=np.float64)
        return int(cumulative.searchsorted(self._random.random() * cumulative[-1], side="right"))

    def _shortlist(self, logits: NDArray[np.float32], best: float) -> NDArray[np.intp]:
        """Apply top-k, top-p and min-p. Sorting is the cost, so whatever must lose is dropped first."""
        settings = self.settings
        pool = _top_k(logits, settings.top_k) if 0 < settings.top_k < logits.size else None
        if settings.top_p == 1 and settings.min_p == 0:
            return _all_tokens(logits.size) if pool is None else pool
        odds = np.exp((logits if pool is None else logits[pool]) - best)
        total = float(odds.sum())
        # Tokens below this floor cannot add up to the share that top-p discards.
        floor = min(1.0, (1 - settings.top_p) * total / odds.size)
        kept = np.flatnonzero(odds >= max(settings.min_p, floor))
        if settings.top_p < 1:
            ranked = np.sort(odds[kept])[::-1]
            last = int(ranked.cumsum(dtype=np.float64).searchsorted(settings.top_p * total))
            kept = kept[odds[kept] >= ranked[min(last, ranked.size - 1)]]
        return kept if pool is None else pool[kept]

    def _penalize(self, logits: NDArray[np.float32], history: Sequence[int]) -> NDArray[np.float32]:
        penalty, span = self.settings.repeat_penalty, self.settings.repeat_last_n
        if penalty == 1 or span == 0:
            return logits
        recent = np.array(history if span < 0 else history[-span:], np.intp)
        logits = logits.copy()
        logits[recent] = np.where(logits[recent] > 0, logits[recent] / penalty, logits[recent] * penalty)
        return logits


@functools.lru_cache(maxsize=2)
def _all_tokens(count: int) -> NDArray[np.intp]:
    return np.arange(count)


def _top_k(logits: NDArray[np.float32], k: int) -> NDArray[np.intp]:
    """The ids of the k largest logits, in rising order of id."""
    floor = -np.inf
    if k <= GROUPS <= logits.size:
        # The k-th best of the groups' maxima is a floor, and few logits are above it.
        maxima = logits[: logits.size // GROUPS * GROUPS].reshape(-1, GROUPS).max(axis=0)
        floor = np.partition(maxima, -k)[-k]
    pool = np.flatnonzero(logits >= floor)
    return np.sort(pool[np.argpartition(logits[pool], -k)[-k:]])
