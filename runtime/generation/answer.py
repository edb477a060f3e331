"""One answer under way: its tokens, its limits and its text."""

import operator
from collections.abc import Sequence
from typing import Literal

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.context import Logits, ModelSequence
from rowloom.runtime.generation.sampling import Sampler, Sampling
from rowloom.runtime.generation.transcript import Transcript
from rowloom.runtime.text.reasoning import ReasoningSplitter
from rowloom.runtime.text.tokenizer import Tokenizer

MAX_CHARACTERS_PER_TOKEN = 32  # on average over a prompt, so that a huge one is refused unread

Ending = Literal["end", "stop", "max_tokens", "context"]


class Answer:
    """Every token of every answer passes `choose`, in order. So guesses and neighbours cannot change it."""

    def __init__(
        self,
        model: ModelSequence,
        tokenizer: Tokenizer,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int | None,
        stop: str | Sequence[str],
        splitter: ReasoningSplitter | None = None,
    ) -> None:
        stops = [stop] if isinstance(stop, str) else list(stop)
        if max_tokens is not None and operator.index(max_tokens) < 0:
            raise RowloomError(f"max_tokens is {max_tokens}; it must be 0 or more, or None for no limit")
        if "" in stops:
            raise RowloomError("a stop string is empty; give some text, or leave it out")

        self.sequence = model  # between steps, it holds all of `history` but the last token
        self.tokenizer = tokenizer
        self.history = prompt.copy()
        self.prompt_length = len(prompt)
        self.sampler = Sampler(sampling, tokenizer.suppressed)
        self.transcript = Transcript(tokenizer, stops, splitter)
        self.ending: Ending | None = "max_tokens" if max_tokens == 0 else None
        self._limit = None if max_tokens is None else len(prompt) + max_tokens
        self._full = model.context + 1

    @property
    def room(self) -> int:
        """The most tokens that may still come."""
        return min(self._full, self._limit or self._full) - len(self.history)

    def choose(self, logits: Logits) -> int:
        """Sample the next token and take it in."""
        token = self.sampler.sample(logits[: len(self.tokenizer)], self.history)
        if token in self.tokenizer.ends:
            self.ending = "end"
            self.transcript.finish(token)
            return token
        self.history.append(token)
        if self.transcript.add(token):
            self.ending = "stop"
        elif not self.room:
            self.ending = "max_tokens" if len(self.history) == self._limit else "context"
            self.transcript.finish()
        return token

    def drop_guesses(self) -> None:
        """Leave the sequence as it would be had nothing been guessed."""
        kept = len(self.history) if self.ending == "end" else len(self.history) - 1
        if self.sequence.length > kept:
            self.sequence.rewind(kept)


def prompt_tokens(prompt: str | Sequence[int], tokenizer: Tokenizer, model: ModelSequence) -> list[int]:
    """The checked tokens of raw text, in which control tokens count, or of a list of tokens."""
    if isinstance(prompt, str):
        check_characters(len(prompt), model)
        prompt = tokenizer.encode(prompt) if prompt else []
    if len(prompt) == 0:
        raise RowloomError("the prompt is empty; give some text")
    check_length(len(prompt), model)
    return token_ids(prompt, model)


def token_ids(tokens: Sequence[int], model: ModelSequence) -> list[int]:
    try:
        ids = list(map(operator.index, tokens))
    except TypeError:
        raise RowloomError("tokens must be integers; `tokenize` turns text into them") from None
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < model.vocabulary:
            raise RowloomError(
                f"there is no token {token}; the vocabulary has ids 0 to {model.vocabulary - 1}"
            )
    return ids


def check_characters(count: int, model: ModelSequence) -> None:
    if count > MAX_CHARACTERS_PER_TOKEN * model.context:
        raise _too_long(f"{count} characters", count // MAX_CHARACTERS_PER_TOKEN, model)


def check_length(tokens: int, model: ModelSequence) -> None:
    if tokens > model.context:
        raise _too_long(f"{tokens} tokens", tokens, model)


def _too_long(size: str, tokens: int, model: ModelSequence) -> RowloomError:
    way_out = "shorten the prompt, or raise the context (-c)"
    if tokens > model.trained_context or model.context == model.trained_context:
        way_out = f"shorten the prompt, as the model was trained for {model.trained_context}"
    return RowloomError(f"{size} are too many for the context of {model.context} tokens; {way_out}")
