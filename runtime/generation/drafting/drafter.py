"""What every drafter offers."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rowloom.runtime.generation.context import ModelSequence
from rowloom.runtime.generation.sampling import Sampler


class Guess(NamedTuple):
    token: int
    confidence: float  # a rough chance that it is right, which is then calibrated against the outcomes


class Drafter(Protocol):
    """Guesses tokens for one sequence. A wrong guess costs time, and never changes the text."""

    def guess(self, sequence: ModelSequence, text: list[int], settled: int, sampler: Sampler) -> Guess | None:
        """The token after `text`, of which the first `settled` are the model's and the rest are guesses.

        At a step's first call `sequence` holds `text[:settled - 1]`. Whatever a drafter appends to it is
        removed before the model runs. Earlier guesses may be another drafter's, and any number of steps may
        pass without a call. Keep no reference to `sequence`, and only copies of `text`.
        """


NewDrafter = Callable[[], Drafter]  # called once for each sequence
