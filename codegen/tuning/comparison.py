"""Telling which of two candidates is faster on a noisy machine."""

import statistics
from collections.abc import Callable

Timer = Callable[[], float]  # seconds for one sample
LEAST_GAIN = 1.015
LEAST_MEMORY_GAIN = 1.05  # what reads memory fastest changes with the load that others put on it
MOST_LOSS = 0.97
# After so many rounds, a candidate needs this median speed-up to go on.
HURDLES = {1: 0.7, 3: 0.97, 7: 1.005, 13: LEAST_GAIN}
ROUNDS, MOST_DEFEATS = 21, 4  # an equal candidate loses so few once in 280 comparisons


def take_turns(first: Timer, second: Timer, turn: int) -> tuple[float, float]:
    """Each goes first in every other round, as a machine's speed drifts."""
    if turn % 2:
        late, early = second(), first()
        return early, late
    return first(), second()


def speed_up(incumbent: Timer, candidate: Timer, turn: int) -> float:
    old, new = take_turns(incumbent, candidate, turn)
    return old / new


def wins(incumbent: Timer, candidate: Timer, least_gain: float = LEAST_GAIN) -> bool:
    """Whether the candidate is faster by more than the noise."""
    gains: list[float] = []
    for turn in range(ROUNDS):
        gains.append(speed_up(incumbent, candidate, turn))
        if (
            statistics.median(gains) < HURDLES.get(len(gains), 0)
            or sum(gain <= 1 for gain in gains) > MOST_DEFEATS
        ):
            return False
        if len(gains) >= 7 and min(gains) > 1.1:
            break
    return statistics.median(gains) >= least_gain


def holds(incumbent: Timer, candidate: Timer) -> bool:
    """Whether the candidate is at least about as fast."""
    return statistics.median(speed_up(incumbent, candidate, turn) for turn in range(7)) >= MOST_LOSS
