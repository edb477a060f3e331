"""Choose the next token from logits."""

import contextlib
import functools
import math
import numbers
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.noise import gumbel_noise
from rowloom.runtime.gguf.file import GgufFile

GROUPS = 1024

# Under general.sampling, a file may say how its model is best sampled.
FILE_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


@dataclass(frozen=True)
class Sampling:
    """llama.cpp's settings and defaults, in its order: penalties, top-k, top-p, min-p, temperature."""

    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int = 40  # 0 keeps all
    top_p: float = 0.95  # 1 keeps all
    min_p: float = 0.05  # 0 keeps all
    repeat_penalty: float = 1.0  # 1 is none
    repeat_last_n: int = 64  # how far back the penalties look; -1 is the whole context
    seed: int | None = None  # None differs from run to run
    presence_penalty: float = 0.0  # taken from the logit of each recent token
    frequency_penalty: float = 0.0  # taken once for each time that the token occurred

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", _is_whole(self.top_k, 0), "a whole number, 0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repeat_penalty", 1e-6 <= self.repeat_penalty <= 1e6, "from 1e-6 to 1e6"),
            ("repeat_last_n", _is_whole(self.repeat_last_n, -1), "a whole number, -1 or more"),
            ("seed", self.seed is None or _is_whole(self.seed, 0), "a whole number, 0 or more"),
            ("presence_penalty", abs(self.presence_penalty) <= 1e6, "from -1e6 to 1e6"),
            ("frequency_penalty", abs(self.frequency_penalty) <= 1e6, "from -1e6 to 1e6"),
        ):
            if not valid:
                raise RowloomError(f"{name} is {getattr(self, name)}; it must be {expected}")


def _is_whole(value: object, minimum: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= minimum


def default_sampling(file: GgufFile) -> Sampling:
    """The settings that a model's file recommends. One that makes no sense is passed over."""
    settings = Sampling()
    for key, name in FILE_KEYS.items():
        value = file.metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float):
            changes: dict[str, Any] = {name: max(value, 0) if name == "top_k" else value}  # -1 also keeps all
            with contextlib.suppress(RowloomError):
                settings = replace(settings, **changes)
    return settings


class Sampler:
    """Draws tokens by one `Sampling`: the winner is the token whose log-probability plus noise is largest.

    The noise depends on the seed, the position and the token alone. So a draw does not depend on earlier
    draws, and a drafter with similar logits mostly draws the same token.
    """

    def __init__(self, settings: Sampling, suppressed: Sequence[int] = ()) -> None:
        self.settings = settings
        self._seed = secrets.randbits(64) if settings.seed is None else int(settings.seed)
        self._suppressed = np.array(suppressed, np.intp)
        self._temperature = min(settings.temperature, 1e30)
        self._is_greedy = settings.temperature == 0 or settings.top_k == 1
        self._penalizes = settings.repeat_last_n != 0 and (
            (settings.repeat_penalty, settings.presence_penalty, settings.frequency_penalty) != (1, 0, 0)
        )

    def sample(self, logits: NDArray[np.float32], history: Sequence[int] = ()) -> int:
        """The token that follows `history`."""
        tokens, values = self._top_k(self._adjusted(logits, history), least=1)
        kept = self._kept(values)
        if kept.size == 1:
            return int(tokens[kept[0]])
        tokens = tokens[kept]
        return int(tokens[self._scores(tokens, values[kept], len(history)).argmax()])

    def sample_with_margin(self, logits: NDArray[np.float32], history: Sequence[int]) -> tuple[int, float]:
        """Also how far its logit could fall before another token scores more, whether that is kept or not."""
        tokens, values = self._top_k(self._adjusted(logits, history), least=2)
        kept, scores = self._kept(values), self._scores(tokens, values, len(history))
        winner = kept[scores[kept].argmax()]
        best, scores[winner] = scores[winner], -np.inf
        return int(tokens[winner]), float(best - scores.max())

    def candidates(self, logits: NDArray[np.float32]) -> NDArray[np.intp]:
        """The tokens that top-k, top-p and min-p leave."""
        tokens, values = self._top_k(logits, least=1)
        return tokens[self._kept(values)]

    def _scores(
        self, tokens: NDArray[np.intp], values: NDArray[np.float32], position: int
    ) -> NDArray[np.float64]:
        return self._temperature * gumbel_noise(self._seed, position, tokens) + values

    def _top_k(self, logits: NDArray[np.float32], least: int) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
        """The likeliest tokens, in no order, and their logits."""
        count = least if self._is_greedy else self.settings.top_k
        if count == 1:
            tokens = np.array([logits.argmax()])
        elif 0 < count < logits.size:
            tokens = _largest(logits, count)
        else:
            return _all_tokens(logits.size), logits
        return tokens, logits[tokens]

    def _kept(self, values: NDArray[np.float32]) -> NDArray[np.intp]:
        """The places of the logits that top-p and min-p leave."""
        settings, best = self.settings, values.argmax()
        top = values[best]
        if not math.isfinite(top):
            raise RowloomError("the model's output is not finite; its weights are damaged, so get it again")
        if self._is_greedy:
            return np.array([best])
        odds = np.exp(values - top)
        total = float(odds.sum())
        # Tokens below this floor cannot add up to the share that top-p discards, so they need no sorting.
        floor = min(1.0, (1 - settings.top_p) * total / odds.size)
        kept: NDArray[np.intp] = (odds >= max(settings.min_p, floor)).nonzero()[0]
        if settings.top_p < 1 and kept.size > 1:
            odds = odds[kept]
            ranked = np.sort(odds)[::-1]
            last = int(ranked.cumsum(dtype=np.float64).searchsorted(settings.top_p * total))
            kept = kept[odds >= ranked[last]] if last + 1 < kept.size else kept
        return kept

    def _adjusted(self, logits: NDArray[np.float32], history: Sequence[int]) -> NDArray[np.float32]:
        """The logits after the penalties, and without the suppressed tokens."""
        if not (self._penalizes or self._suppressed.size):
            return logits
        settings, logits = self.settings, logits.copy()
        logits[self._suppressed[self._suppressed < logits.size]] = -np.inf  # a drafter may have fewer tokens
        if self._penalizes:
            span, factor = settings.repeat_last_n, settings.repeat_penalty
            recent = np.array(history if span < 0 else history[-span:], np.intp)
            tokens, counts = np.unique(recent[recent < logits.size], return_counts=True)
            scaled = np.where(logits[tokens] > 0, logits[tokens] / factor, logits[tokens] * factor)
            logits[tokens] = scaled - (settings.presence_penalty + counts * settings.frequency_penalty)
        return logits


@functools.lru_cache(maxsize=2)
def _all_tokens(count: int) -> NDArray[np.intp]:
    return np.arange(count)


def _largest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the largest logits, in one pass over them. A NaN counts as large."""
    if not count <= GROUPS <= logits.size:
        return logits.argpartition(-count)[-count:]
    # Token t is in group t % GROUPS. The best tokens are all in the groups with the best maxima.
    whole = logits.size // GROUPS * GROUPS
    maxima, rest = np.maximum.reduce(logits[:whole].reshape(-1, GROUPS)), logits[whole:]
    if rest.size:
        np.maximum(maxima[: rest.size], rest, out=maxima[: rest.size])
    groups = maxima.argpartition(-count)[-count:]
    pool: NDArray[np.intp] = (np.arange(0, logits.size, GROUPS)[:, None] + groups).ravel()
    if rest.size:
        pool = pool[pool < logits.size]
    return pool[logits[pool].argpartition(-count)[-count:]]
