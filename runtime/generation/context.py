"""Bring a sequence to the end of a prompt, so that the result does not depend on what it held before.

A step of up to FEW_TOKENS tokens takes one set of kernels, and a larger step another. Within either set
a token's logits have the same bits in any company. Between the sets they differ a little, which is enough to
change a sampled text. So answers are computed in small steps only, and long prompts in large ones only.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.native.abi import FEW_TOKENS

Logits = NDArray[np.float32]


class ModelSequence(Protocol):
    """One sequence of a model, as generation sees it."""

    @property
    def context(self) -> int: ...
    @property
    def trained_context(self) -> int: ...
    @property
    def vocabulary(self) -> int: ...
    @property
    def batch(self) -> int: ...
    @property
    def batch_invariant(self) -> bool: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def length(self) -> int: ...
    @property
    def evaluated(self) -> int: ...
    @property
    def room(self) -> int: ...
    @property
    def lock(self) -> AbstractContextManager[object]: ...
    def evaluate(self, tokens: Sequence[int], outputs: int = 1) -> Logits: ...
    def evaluate_many(self, parts: Sequence[tuple[Self, Sequence[int], int]], /) -> list[Logits]: ...
    def rewind(self, length: int, /) -> None: ...
    def sequence(self) -> Self: ...
    def fork(self) -> Self: ...
    def close(self) -> None: ...


def common_prefix(first: list[int], second: list[int]) -> int:
    """The number of tokens that both start with."""
    shorter = min(len(first), len(second))
    # Most often they part near the end, and comparing slices is far faster than a loop.
    start = max(0, shorter - 2 * FEW_TOKENS)
    if first[:start] != second[:start]:
        start = 0
    return next((index for index in range(start, shorter) if first[index] != second[index]), shorter)


def _cuts_freely(model: ModelSequence) -> bool:
    """An expert's kernel depends on its share of a batch, so with experts all cuts are at whole batches."""
    return model.batch_invariant and model.batch > 2 * FEW_TOKENS


def exact_cut(model: ModelSequence, shared: int, length: int) -> int:
    """The last place up to `shared` from which a prompt of `length` tokens goes on with the same bits."""
    if not _cuts_freely(model):
        return min(shared, length - 1) // model.batch * model.batch
    cut = min(shared, length - FEW_TOKENS - 1)
    return cut if cut > FEW_TOKENS else 0  # fewer tokens may be left from a short prompt


def evaluate_prompt(sequence: ModelSequence, prompt: list[int], exact: bool = True) -> tuple[Logits, int]:
    """The logits after a prompt, and how many of its tokens the sequence already held.

    `exact` gives the bits that an empty sequence would, for which it may repeat the last tokens it holds.
    """
    reused = min(common_prefix(sequence.tokens, prompt), len(prompt) - 1)
    while True:  # a window or a recurrent state may have to go back further than it is asked to
        reused = exact_cut(sequence, reused, len(prompt)) if exact else reused
        sequence.rewind(reused)
        if sequence.evaluated == reused:
            break
        reused = sequence.evaluated

    # The last batch gets a call of its own, which leaves a checkpoint before it.
    last = reused + (len(prompt) - 1 - reused) // sequence.batch * sequence.batch
    if last > reused:
        if _cuts_freely(sequence):
            last = min(last, len(prompt) - FEW_TOKENS - 1)  # or it would be a small step
        sequence.evaluate(prompt[reused:last], 0)
    return sequence.evaluate(prompt[last:])[-1], reused


def restore(sequence: ModelSequence, tokens: list[int], prompt_length: int) -> None:
    """Make a sequence hold a prompt and the start of its answer again, by the steps that first made them."""
    sequence.rewind(common_prefix(sequence.tokens, tokens))
    sequence.rewind(sequence.evaluated)  # or what a window or a state has lost would come in one large step
    if sequence.length < prompt_length:
        evaluate_prompt(sequence, tokens[:prompt_length])
    while (start := sequence.length) < len(tokens):
        sequence.evaluate(tokens[start : start + min(FEW_TOKENS, sequence.room)], 0)
