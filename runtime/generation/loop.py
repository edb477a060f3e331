"""Continue a prompt, as its text is read."""

import time
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from rowloom.runtime.generation.answer import Answer, Ending, check_characters, prompt_tokens
from rowloom.runtime.generation.context import ModelSequence, evaluate_prompt, restore
from rowloom.runtime.generation.drafting.speculation import Speculation
from rowloom.runtime.generation.sampling import Sampling
from rowloom.runtime.text.chat_template import ChatTemplate, Message, Variables, check_messages
from rowloom.runtime.text.reasoning import Part, ReasoningSplitter
from rowloom.runtime.text.tokenizer import Tokenizer


class LanguageModel(ModelSequence, Protocol):
    """What generation needs of a model."""

    @property
    def tokenizer(self) -> Tokenizer: ...
    @property
    def chat_template(self) -> ChatTemplate: ...
    @property
    def speculation(self) -> Speculation: ...
    @property
    def sequence_bytes(self) -> int: ...


@dataclass
class _AnswerRecord:
    """What the next prompt must know of an answer, even if its reader has dropped it."""

    answer: weakref.ref[Answer]
    prompt: list[int]
    was_read: bool = False  # to its end


# The answer that last began in each model's own context.
_LATEST: MutableMapping[LanguageModel, _AnswerRecord] = weakref.WeakKeyDictionary()


class Generation(Iterator[str]):
    """An answer that is computed as it is read, in pieces of whole characters.

    The counts and times grow during iteration, and `ending` then says what ended the answer. With `special`,
    the pieces are all that the model writes, with its reasoning and its control tokens.
    """

    def __init__(self, model: LanguageModel, answer: Answer, special: bool, exact: bool) -> None:
        self.special = special
        self.reused_tokens = self.prompt_tokens = self.decoded_tokens = self.steps = 0
        self.prompt_seconds = self.decode_seconds = 0.0
        self._model, self._answer, self._exact = model, answer, exact
        self._record = _AnswerRecord(weakref.ref(answer), answer.history.copy())
        self._parts_read = 0

    @property
    def tokens(self) -> list[int]:
        return self._answer.history[self._answer.prompt_length :]

    @property
    def ending(self) -> Ending | None:
        return self._answer.ending

    @property
    def text(self) -> str:
        """The answer so far, without reasoning or control tokens."""
        return self._answer.transcript.text("answer")

    @property
    def reasoning(self) -> str:
        return self._answer.transcript.text("reasoning")

    def __next__(self) -> str:
        for part in self.parts():
            if self.special or part.kind == "answer":
                return part.text
        raise StopIteration

    def parts(self) -> Iterator[Part]:
        """The pieces of every kind that have not been read yet."""
        parts = self._answer.transcript.parts
        while self._parts_read < len(parts) or not self.ending:
            if self._parts_read < len(parts):
                self._parts_read += 1
                yield parts[self._parts_read - 1]
                continue
            with self._model.lock:
                if self.prompt_tokens:
                    self._step()
                else:
                    self._read_prompt()
        self._record.was_read = True

    def _read_prompt(self) -> None:
        model, prompt, start = self._model, self._answer.history, time.perf_counter()
        latest, held = _LATEST.get(model), model.tokens
        previous = latest.answer() if latest else None
        # An answer that is still being read moves to a sequence of its own, or each would evict the other.
        if previous and previous is not self._answer and not previous.ending:
            previous.sequence = model.fork()
        _LATEST[model] = self._record

        # A prompt that goes on from an answer, or from the caller's own `evaluate`, keeps all of that.
        goes_on = 0 < len(held) < len(prompt) and prompt[: len(held)] == held
        if latest and held[: len(latest.prompt)] == latest.prompt:
            # How much of an unread answer the context holds depends on the guesses, so none of it is kept.
            keeps_answer = latest.was_read and held != latest.prompt and (goes_on or not self._exact)
            if not keeps_answer:
                model.rewind(len(latest.prompt))
                goes_on = False
        logits, self.reused_tokens = evaluate_prompt(model, prompt, self._exact and not goes_on)
        evaluated = len(prompt) - self.reused_tokens
        self._answer.choose(logits)
        self.prompt_tokens, self.prompt_seconds = evaluated, time.perf_counter() - start

    def _step(self) -> None:
        answer, start = self._answer, time.perf_counter()
        # The caller may have used the model between two pieces.
        if answer.sequence.tokens != answer.history[:-1]:
            restore(answer.sequence, answer.history[:-1], answer.prompt_length)
        self.decoded_tokens += self._model.speculation.step([answer])
        self.steps += 1
        self.decode_seconds += time.perf_counter() - start
        if answer.ending and answer.sequence is not self._model:
            answer.sequence.close()


def complete(
    model: LanguageModel,
    prompt: str | Sequence[int],
    sampling: Sampling,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    special: bool = False,
) -> Generation:
    """Continue raw text, in which control tokens count, or tokens."""
    tokens = prompt_tokens(prompt, model.tokenizer, model)
    answer = Answer(model, model.tokenizer, tokens, sampling, max_tokens, stop)
    return Generation(model, answer, special, exact=True)


def reply(
    model: LanguageModel,
    messages: Sequence[Message],
    sampling: Sampling,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    special: bool = False,
    variables: Variables | None = None,
) -> Generation:
    """Write the assistant's next message."""
    check_characters(check_messages(messages), model)
    tokenizer = model.tokenizer
    tokens = prompt_tokens(model.chat_template.encode(messages, variables=variables), tokenizer, model)
    answer = Answer(
        model, tokenizer, tokens, sampling, max_tokens, stop, ReasoningSplitter(tokenizer, tokens)
    )
    # In a conversation under way, keeping the earlier turns matters more than the last bits of the logits.
    under_way = any(message["role"] == "assistant" for message in messages)
    return Generation(model, answer, special, exact=not under_way)


def opening(system: str | None) -> list[Message]:
    """A conversation before its first question. With None, the template's own system prompt applies."""
    return [] if system is None else [{"role": "system", "content": system}]
