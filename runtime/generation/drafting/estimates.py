"""Running estimates of what guesses cost and of how often they are right."""

import math
from collections import deque
from itertools import pairwise
from statistics import median_low

from rowloom.runtime.native.abi import FEW_TOKENS

ASSUMED_SLOPE = 0.1  # the cost of a further token, as a share of a step, until it has been measured
LEAST_SLOPE = 0.005
SAMPLES = 7
OPTIMISM = 0.25  # of a step, taken off a size that has not been measured, so that it gets tried if it may pay
RETRY_SHARE = 0.005  # of the time, for seeing whether what did not pay has got better
LEAST_MEMORY_STEPS = 50
REFRESH_STEPS = 16
BINS = 20
PRIOR_TRIALS = 6
CAUTION = 1.2  # standard errors. Guesses are judged even if unchecked, so doubt loses no knowledge.
MEMORY = 0.99


class StepCosts:
    """The time of a step by its number of tokens, relative to a step of one.

    The machine's speed drifts, and steps slow down as the context grows. So each step is compared only with
    the few before it.
    """

    relative: list[float]  # indexed by the number of tokens
    further: list[float]  # what a further token adds to that

    def __init__(self) -> None:
        self.unit = 0.0  # seconds, of a step of one token
        self._units: deque[float] = deque(maxlen=3)
        self._samples: dict[int, deque[float]] = {}
        self._last_used: dict[int, int] = {}
        self._steps = self._last_size = 0
        self._refresh()

    def record(self, size: int, seconds: float) -> None:
        self._steps += 1
        self._last_used[size] = self._steps
        is_new = size > 1 and self.is_ready and len(self._samples.get(size, ())) < 2
        if size > 1 and self.is_ready and (is_new or size != self._last_size):
            ratio = min(seconds / self.unit, size)  # any more is a pause of the machine
            self._samples.setdefault(size, deque(maxlen=SAMPLES)).append(ratio)
        if is_new or self._steps % REFRESH_STEPS == 0:
            self._refresh()
        if not is_new:
            self._units.append(seconds / self.relative[size])
            self.unit = median_low(self._units)
        self._last_size = size

    @property
    def is_ready(self) -> bool:
        """Whether there are steps to compare with."""
        return len(self._units) > 1

    def _refresh(self) -> None:
        for size, ratios in list(self._samples.items()):
            if self._steps - self._last_used[size] > LEAST_MEMORY_STEPS + (min(ratios) - 1) / RETRY_SHARE:
                del self._samples[size]
        known = {1: 1.0}
        if sum(map(len, self._samples.values())) > 1:  # the first larger step also warms up its kernels
            known |= {size: median_low(ratios) for size, ratios in self._samples.items()}
        costs = _fill_in(known)
        for size in range(FEW_TOKENS - 1, 1, -1):  # fewer tokens cannot cost more
            costs[size] = min(costs[size], costs[size + 1] - LEAST_SLOPE)
        self.relative = [max(cost, 1 + LEAST_SLOPE * (size - 1)) for size, cost in enumerate(costs)]
        # Costs rise in stairs, so a further token may be priced by the mean over the next few.
        self.further = [
            min((later - cost) / more for more, later in enumerate(self.relative[size + 1 : size + 4], 1))
            for size, cost in enumerate(self.relative[:-1])
        ]


def _fill_in(known: dict[int, float]) -> list[float]:
    """A cost for every size from 0, along straight lines between the known ones and beyond."""
    largest = max(known)
    if largest == 1:
        return [1 + ASSUMED_SLOPE * (size - 1) for size in range(FEW_TOKENS + 1)]
    beyond = {FEW_TOKENS + 1: 1 + (known[largest] - 1) / (largest - 1) * FEW_TOKENS}
    costs = [1.0]
    for (low, start), (high, end) in pairwise(sorted((known | beyond).items())):
        slope = (end - start) / (high - low)
        costs += [start + max(slope * more / 2, slope * more - OPTIMISM) for more in range(high - low)]
    return costs


class TrackRecord:
    """How one drafter has done lately."""

    def __init__(self) -> None:
        self.seconds = 0.0  # of one guess
        self.last_asked = 0  # the step
        self._times: deque[float] = deque(maxlen=5)
        self._right = [0.0] * (BINS + 1)  # by confidence
        self._trials = [0.0] * (BINS + 1)
        self._all_right, self._all_trials = 0.8 * PRIOR_TRIALS, float(PRIOR_TRIALS)

    @property
    def mean_chance(self) -> float:
        return self._all_right / self._all_trials

    def chance(self, confidence: float) -> float:
        """A low estimate of the share of guesses with this confidence that are right."""
        index = round(confidence * BINS)
        trials = self._trials[index] + PRIOR_TRIALS
        share = (self._right[index] + PRIOR_TRIALS * confidence) / trials
        return share - CAUTION * (1 - share) * math.sqrt(share / trials)

    def record_time(self, seconds: float) -> None:
        self._times.append(seconds)
        # The first guess also reads the prompt.
        self.seconds = median_low(self._times) if len(self._times) > 1 else 0.0

    def record_outcome(self, confidence: float, right: bool) -> None:
        index = round(confidence * BINS)
        self._right[index] = MEMORY * self._right[index] + right
        self._trials[index] = MEMORY * self._trials[index] + 1
        self._all_right = MEMORY * self._all_right + right
        self._all_trials = MEMORY * self._all_trials + 1
