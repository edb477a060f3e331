"""Drafters that run weights, on the model's own threads."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from rowloom.runtime.generation.context import common_prefix
from rowloom.runtime.generation.drafting.drafter import Drafter, Guess
from rowloom.runtime.generation.drafting.from_logits import guess_from_logits, shared_vocabulary
from rowloom.runtime.generation.sampling import Sampler
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.engine import Engine, Request
from rowloom.runtime.model.four_bit_copy import four_bit_copy
from rowloom.runtime.model.head_plan import Row
from rowloom.runtime.model.shared import Shared
from rowloom.runtime.native.abi import FEW_TOKENS
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.tokenizer import Tokenizer

Draft = str | os.PathLike[str] | None  # "lookup", "self", "none" or None, or a model's path
WITHOUT_WEIGHTS = ("lookup", "none", None)
DRAFT_BATCH = 256  # a drafter's buffers stay smaller than the model's


class ModelDrafter:
    """Keeps a context of its own for the draft weights, and brings it up to date when it is asked."""

    def __init__(self, shared: Shared, vocabulary: int) -> None:
        self._shared, self._vocabulary = shared, vocabulary
        self._context = shared.draft_engine.new_context()

    def guess(self, sequence: Any, text: list[int], settled: int, sampler: Sampler) -> Guess | None:
        engine, context = self._shared.draft_engine, self._context
        if len(text) > engine.context:
            return None
        context.rewind(min(common_prefix(context.tokens, text), len(text) - 1))
        # A token that only the real model has, such as one for tools, is read as any other.
        ids = [token if token < engine.vocabulary else 0 for token in text[len(context.tokens) :]]
        logits = engine.evaluate(self._shared.pools, [Request(context, ids, 1)])
        return guess_from_logits(logits[0, : self._vocabulary], text, sampler)


class SelfDrafter:
    """Runs the 4-bit copy on the model's own KV cache, so it needs no pass over the prompt.

    What it writes there lies past the settled tokens, where the model's step then writes its own.
    """

    def __init__(self, shared: Shared, vocabulary: int) -> None:
        self._shared, self._vocabulary = shared, vocabulary

    def guess(self, sequence: Any, text: list[int], settled: int, sampler: Sampler) -> Guess | None:
        context = sequence._open_context()
        if context.evaluated < len(context.tokens):  # the model itself must catch up on those
            return None
        request = Request(context, text[len(context.tokens) :], 1)
        logits = self._shared.draft_engine.evaluate(self._shared.pools, [request])
        return guess_from_logits(logits[0, : self._vocabulary], text, sampler)


class HeadDrafter:
    """Runs the model's prediction head on each token that is not yet in the context."""

    def __init__(self, shared: Shared, vocabulary: int) -> None:
        self._shared, self._vocabulary = shared, vocabulary
        self._start = 0
        self._chain: list[tuple[int, Row]] = []  # each token from `_start` on, and the hidden state after it

    def guess(self, sequence: Any, text: list[int], settled: int, sampler: Sampler) -> Guess | None:
        head, context = self._shared.engine.head, sequence._open_context()
        if head is None or (hidden := head.last_hidden(context)) is None:
            return None
        new = text[context.evaluated :]
        known = [token for token, _ in self._chain] if self._start == context.evaluated else []
        self._start, self._chain = context.evaluated, self._chain[: common_prefix(known, new[:-1])]
        for token in new[len(self._chain) :]:
            before = self._chain[-1][1] if self._chain else hidden
            logits, after = head.run(self._shared.pools.generation, context, len(self._chain), token, before)
            self._chain.append((token, after))
        return guess_from_logits(logits[: self._vocabulary], text, sampler)


def load_draft(
    draft: str | os.PathLike[str],
    file: GgufFile,
    engine: Engine,
    tokenizer: Tokenizer,
    kernels: Kernels,
    pool: ThreadPool,
) -> tuple[Engine, Callable[[Shared], Drafter]]:
    """The engine for "self" or for a model's path, and what makes a drafter that runs it."""
    if draft == "self":
        source, vocabulary = four_bit_copy(file, kernels, pool.size), len(tokenizer)
    else:
        source = GgufFile.open(draft)
        vocabulary = shared_vocabulary(tokenizer, Tokenizer.from_gguf(source), str(source.path))
    with source:
        weights = WeightStore(source, kernels, repack=draft != "self")
        batch = FEW_TOKENS if draft == "self" else DRAFT_BATCH
        draft_engine = Engine(source, weights, kernels, engine.context, batch)
        weights.fill(pool, lambda share: None)
    return draft_engine, partial(SelfDrafter if draft == "self" else ModelDrafter, vocabulary=vocabulary)
