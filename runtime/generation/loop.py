"""Continue a prompt, token by token."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampler, Sampling
from rowloom.runtime.text.chat_template import ChatTemplate, Message, check_messages
from rowloom.runtime.text.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 32  # on average over a prompt, so that a huge one is refused unread


class LanguageModel(Protocol):
    """What generation needs of a model."""

    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def chat_template(self) -> ChatTemplate: ...
    @property
    def context(self) -> int: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def lock(self) -> AbstractContextManager[object]: ...
    def evaluate(self, tokens: Sequence[int], /) -> NDArray[np.float32]: ...
    def rewind(self, length: int, /) -> None: ...


class Generation(Iterator[str]):
    """An answer that is computed as it is read, in pieces of whole characters.

    Whatever start the prompt shares with the model's context is not evaluated again. The counts and
    times grow during iteration, and `ending` then says what ended the answer.
    """

    def __init__(
        self,
        model: LanguageModel,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        drop_first_space: bool = False,
    ) -> None:
        stops = [stop] if isinstance(stop, str) else list(stop)
        if len(prompt) == 0:
            raise RowloomError("the prompt is empty; give some text")
        if len(prompt) > model.context:
            raise _too_long(f"{len(prompt)} tokens", model)
        if max_tokens is not None and max_tokens < 0:
            raise RowloomError(f"max_tokens is {max_tokens}; it must be 0 or more, or None for no limit")
        if "" in stops:
            raise RowloomError("a stop string is empty; give some text, or leave it out")

        self.tokens: list[int] = []
        self.ending: Literal["end", "stop", "max_tokens", "context"] | None = None
        self.reused_tokens = self.prompt_tokens = self.decoded_tokens = 0
        self.prompt_seconds = self.decode_seconds = 0.0
        self._model = model
        pieces = model.tokenizer.stream(self._sample(list(prompt), Sampler(sampling), max_tokens))
        self._pieces = self._until_stop(_without_first_space(pieces) if drop_first_space else pieces, stops)

    def __next__(self) -> str:
        return next(self._pieces)

    def _sample(self, history: list[int], sampler: Sampler, max_tokens: int | None) -> Iterator[int]:
        tokenizer = self._model.tokenizer
        while len(self.tokens) != max_tokens:
            if len(history) > self._model.context:
                self.ending = "context"
                return
            start = time.perf_counter()
            with self._model.lock:
                logits, reused = self._next_logits(history)
            token = sampler.sample(logits[: len(tokenizer)], history)
            if self.tokens:
                self.decoded_tokens += 1
                self.decode_seconds += time.perf_counter() - start
            else:
                self.reused_tokens, self.prompt_tokens = reused, len(history) - reused
                self.prompt_seconds = time.perf_counter() - start
            if token in tokenizer.ends:
                self.ending = "end"
                return
            history.append(token)
            self.tokens.append(token)
            yield token
        self.ending = "max_tokens"

    def _next_logits(self, history: list[int]) -> tuple[NDArray[np.float32], int]:
        # Compared at every step, because the model may serve another caller between two pieces.
        held, shared = list(self._model.tokens), len(history) - 1
        if held != history[:-1]:
            limit = min(len(held), shared)
            self._model.rewind(next((i for i in range(limit) if held[i] != history[i]), limit))
            shared = len(self._model.tokens)
        return self._model.evaluate(history[shared:])[-1], shared

    def _until_stop(self, pieces: Iterable[str], stops: list[str]) -> Iterator[str]:
        """Pass text on, holding back any end of it that may grow into a stop string."""
        held = ""
        for piece in pieces:
            held += piece
            if starts := [held.index(stop) for stop in stops if stop in held]:
                self.ending, held = "stop", held[: min(starts)]
                break
            doubtful = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in stops))
            if safe := next(doubtful, len(held)):
                yield held[:safe]
                held = held[safe:]
        if held:
            yield held


def complete(
    model: LanguageModel,
    prompt: str | Sequence[int],
    sampling: Sampling,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
) -> Generation:
    """Continue raw text, in which control tokens count, or tokens."""
    if isinstance(prompt, str):
        _check_size(len(prompt), model)
        prompt = model.tokenizer.encode(prompt) if prompt else []
    return Generation(model, prompt, sampling, max_tokens, stop)


def reply(
    model: LanguageModel,
    messages: Sequence[Message],
    sampling: Sampling,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
) -> Generation:
    """Write the assistant's next message."""
    _check_size(check_messages(messages), model)
    prompt = model.chat_template.encode(messages)
    return Generation(model, prompt, sampling, max_tokens, stop, model.tokenizer.adds_space)


def opening(system: str | None) -> list[Message]:
    """A conversation before its first question. With None, the template's own system prompt applies."""
    return [] if system is None else [{"role": "system", "content": system}]


def _without_first_space(pieces: Iterator[str]) -> Iterator[str]:
    yield next(pieces, "").removeprefix(" ")
    yield from pieces


def _check_size(characters: int, model: LanguageModel) -> None:
    if characters > MAX_CHARACTERS_PER_TOKEN * model.context:
        raise _too_long(f"{characters} characters", model)


def _too_long(size: str, model: LanguageModel) -> RowloomError:
    return RowloomError(
        f"the prompt has {size}, too many for the context of {model.context} tokens; "
        "shorten it, or raise the context (-c)"
    )
