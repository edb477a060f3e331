"""Telling which of two candidates is faster on a machine whose speed changes from second to second."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

Timer = Callable[[], float]  # seconds for one sample
LEAST_GAIN = 1.02
MOST_LOSS = 0.97
FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Estimate:
    """Of a candidate's speed over the incumbent's."""

    gain: float
    error: float  # one standard error
    rounds: int


def _estimate(ratios: list[float]) -> Estimate:
    """A trimmed mean, with Yuen's error. Trimming drops the rounds in which the machine changed speed."""
    logs, cut = sorted(map(math.log, ratios)), (len(ratios) + 1) // 5
    kept = logs[cut : len(logs) - cut]
    spread = statistics.stdev([kept[0]] * cut + kept + [kept[-1]] * cut)
    return Estimate(math.exp(statistics.fmean(kept)), spread * math.sqrt(len(logs)) / len(kept), len(logs))


def _estimates(incumbent: Timer, candidate: Timer, rounds: int) -> Iterator[Estimate]:
    """A round times one right after the other, and each goes first in every other round."""
    ratios = []
    for turn in range(rounds):
        if turn % 2:
            new, old = candidate(), incumbent()
        else:
            old, new = incumbent(), candidate()
        ratios.append(old / new)
        if len(ratios) >= FEWEST_ROUNDS:
            yield _estimate(ratios)


def wins(incumbent: Timer, candidate: Timer, least_gain: float = LEAST_GAIN) -> bool:
    """Whether the candidate is faster, and by more than the noise. It takes more rounds in more noise."""
    for found in _estimates(incumbent, candidate, rounds=40):
        if found.gain + 2 * found.error < least_gain:
            return False
        if found.rounds >= 8 and found.gain >= max(least_gain, 1 + 3.5 * found.error):
            return True
    return False


def speed_up(
    incumbent: Timer, candidate: Timer, bar: float | None = None, deadline: float = math.inf
) -> float:
    """The candidate's gain. Timing ends early once that is clearly above or below `bar`."""
    for found in _estimates(incumbent, candidate, rounds=15):
        settled = bar is not None and found.rounds >= 5 and abs(found.gain - bar) > 2.5 * found.error
        if settled or time.monotonic() > deadline:
            break
    return found.gain
