"""A GGUF language model, ready to run."""

import copy
import operator
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation import many
from rowloom.runtime.generation.answer import check_length, token_ids
from rowloom.runtime.generation.drafting.speculation import Speculation
from rowloom.runtime.generation.loop import Generation, complete, reply
from rowloom.runtime.generation.sampling import Sampling, default_sampling
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.context import Context
from rowloom.runtime.model.drafts import WITHOUT_WEIGHTS, Draft, HeadDrafter, load_draft
from rowloom.runtime.model.engine import Engine, Pools, Request
from rowloom.runtime.model.rewinds import PendingRewinds
from rowloom.runtime.model.shared import CLOSED, Shared
from rowloom.runtime.native.cores import thread_count
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.chat_template import ChatTemplate, Message, Variables, read_chat_template
from rowloom.runtime.text.tokenizer import Tokenizer

DEFAULT_BATCH = 512
MAX_BATCH = 1 << 13


class Model:
    """Weights, the threads that compute, and one context: a sequence of tokens with its KV cache.

    `sequence` gives further contexts on the same weights. Calls from several threads take turns.
    """

    context: int  # the most tokens that it can hold
    trained_context: int  # the most that `context` can be
    batch: int  # the most tokens in one step
    vocabulary: int  # the number of logits for each token
    threads: int
    prompt_threads: int  # for steps of many tokens
    sampling: Sampling  # the defaults, which its file may set
    sequence_bytes: int  # that each sequence takes beside its KV cache, for the state of recurrent layers
    batch_invariant: bool  # whether a prompt has the same bits wherever its batches are cut

    def __init__(
        self,
        file: GgufFile,
        kernels: Kernels,
        threads: int | None,
        context: int | None,
        repack: bool,
        batch: int,
        progress: Callable[[float], None],
        prompt_threads: int | None,
        draft: Draft,
    ) -> None:
        """Use `Model.load`."""
        if not 1 <= batch <= MAX_BATCH:
            raise RowloomError(f"cannot work in batches of {batch} tokens; choose 1 to {MAX_BATCH}")
        weights = WeightStore(file, kernels, repack)
        engine = Engine(file, weights, kernels, context, batch, with_head=draft == "lookup")

        self.path = file.path
        self.kernels = kernels
        self.context, self.trained_context = engine.context, engine.trained_context
        self.vocabulary, self.batch = engine.vocabulary, engine.plan.batch
        self.threads = thread_count(threads)
        self.prompt_threads = thread_count(self.threads if prompt_threads is None else prompt_threads)
        self._chat_template = read_chat_template(file, self.vocabulary)
        self.sampling, self.batch_invariant = default_sampling(file), engine.batch_invariant
        pools = {count: ThreadPool(kernels.library, count) for count in {self.threads, self.prompt_threads}}
        pool = pools[self.threads]
        draft_engine = drafter = None
        if draft is not None and draft not in WITHOUT_WEIGHTS:
            draft_engine, drafter = load_draft(draft, file, engine, self.tokenizer, kernels, pool)
        elif engine.head and self._chat_template:
            drafter = partial(HeadDrafter, vocabulary=len(self.tokenizer))
        weights.fill(pool, progress)
        self._shared = Shared(engine, Pools(pool, pools[self.prompt_threads]), draft_engine)
        new_drafter = partial(drafter, self._shared) if drafter else None
        self.speculation = Speculation(lookup=draft not in (None, "none"), drafter=new_drafter)
        self._begin(engine.new_context(), owner=True)
        self.sequence_bytes = sum(memory.fixed_bytes for memory in self._open_context().memories)

    def _begin(self, context: Context, owner: bool) -> None:
        self._context: Context | None = context
        self._owner = owner  # of the weights and threads
        self._rewinds = PendingRewinds()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | GgufFile,
        kernels: Kernels,
        threads: int | None = None,
        context: int | None = None,
        repack: bool = True,
        batch: int = DEFAULT_BATCH,
        progress: Callable[[float], None] = lambda share: None,
        prompt_threads: int | None = None,
        draft: Draft = "lookup",
    ) -> Self:
        """Load a GGUF file, or any one shard of a split model. An open `GgufFile` is taken over and closed.

        `threads` defaults to the usable performance cores, and `context` to the length that the model was
        trained for, which is also its limit. `repack` copies each matrix to its fastest layout, and calls
        `progress` with each share of that work that is done. Prompts are evaluated `batch` tokens at a
        time, on `prompt_threads` if given. `draft` guesses tokens ahead, which changes only the speed:
        "lookup", "self" for a 4-bit copy, a smaller model's path, or None. With "lookup", a file's
        prediction head guesses too.
        """
        with path if isinstance(path, GgufFile) else GgufFile.open(path) as file:
            return cls(file, kernels, threads, context, repack, batch, progress, prompt_threads, draft)

    @property
    def chat_template(self) -> ChatTemplate:
        if self._chat_template is None:
            raise RowloomError(f"{self.path}: the file has no tokenizer; give token ids to `logits`")
        return self._chat_template

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat_template.tokenizer

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens in the context."""
        return self._seen_tokens().copy()

    @property
    def length(self) -> int:
        """The number of tokens in the context."""
        return len(self._seen_tokens())

    @property
    def evaluated(self) -> int:
        """How many of them the layers still hold. After a long `rewind`, the next step makes up the rest."""
        return self._open_context().evaluated

    @property
    def room(self) -> int:
        """How many tokens one call can append and still give the logits that appending them singly would."""
        turn, length = self._shared.engine.turning_length, self.length
        if turn is None or length > turn:
            return self.context - length
        return min(self.context - length, max(1, turn - length))  # the token that crosses it goes alone

    @property
    def lock(self) -> threading.RLock:
        """Hold it to make several calls with no other thread's in between. All sequences share it."""
        return self._shared.lock

    def sequence(self) -> Self:
        """Another context, empty, on the same weights and threads."""
        return self._with_context(self._shared.engine.new_context())

    def fork(self, length: int | None = None) -> Self:
        """Another context that starts with this one's tokens, or with the first `length` of them."""
        with self.lock:
            length = self.length if length is None else self._checked_length(length)
            return self._with_context(self._open_context().fork(length))

    def _with_context(self, context: Context) -> Self:
        other = copy.copy(self)
        other._begin(context, owner=False)
        return other

    def tokenize(self, text: str, add_bos: bool = True, parse_special: bool = True) -> list[int]:
        """The tokens that llama-tokenize gives."""
        return self.tokenizer.encode(text, add_bos, parse_special)

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        special: bool = False,
        **sampling: Any,
    ) -> Generation:
        """Continue a prompt, with no chat template. `sampling` holds fields of `Sampling`."""
        return complete(self, prompt, replace(self.sampling, **sampling), max_tokens, stop, special)

    def chat(
        self,
        messages: Sequence[Message],
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        special: bool = False,
        chat_template_kwargs: Variables | None = None,
        **sampling: Any,
    ) -> Generation:
        """Write the assistant's answer to messages, each with a "role" and a "content"."""
        settings = replace(self.sampling, **sampling)
        return reply(self, messages, settings, max_tokens, stop, special, chat_template_kwargs)

    def generate_many(
        self,
        prompts: Iterable[str | Sequence[int]],
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        **sampling: Any,
    ) -> list[str]:
        """The text that `generate` gives for each prompt, several of them in each step."""
        return many.generate_many(self, prompts, replace(self.sampling, **sampling), max_tokens, stop)

    def score(self, prompt: str | Sequence[int], continuations: Iterable[str | Sequence[int]]) -> list[float]:
        """The natural logarithm of each continuation's probability after the prompt."""
        return many.score(self, prompt, continuations)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """[len(tokens), vocabulary], from an empty context. The context then holds `tokens`."""
        with self.lock:
            ids = self._checked(tokens, 0)
            self.rewind(0)
            return self.evaluate(ids, len(ids))

    def evaluate(self, tokens: Sequence[int], outputs: int = 1) -> NDArray[np.float32]:
        """Append tokens to the context, and return the logits [outputs, vocabulary] of the last ones."""
        with self.lock:
            return self._shared.engine.evaluate(self._shared.pools, [self._request(tokens, outputs)])

    def evaluate_many(self, parts: Sequence[tuple["Model", Sequence[int], int]]) -> list[NDArray[np.float32]]:
        """`evaluate` for each (sequence, tokens, outputs), in steps that read the weights once for all."""
        if any(sequence._shared is not self._shared for sequence, _, _ in parts):
            raise RowloomError("a sequence belongs to another model; make it with this one's `sequence`")
        if len({id(sequence) for sequence, _, _ in parts}) < len(parts):
            raise RowloomError("a sequence is named twice; join its tokens into one part")
        with self.lock:
            requests = [sequence._request(tokens, outputs) for sequence, tokens, outputs in parts]
            logits = self._shared.engine.evaluate(self._shared.pools, requests)
        ends = accumulate(request.outputs for request in requests)
        return [logits[end - request.outputs : end] for request, end in zip(requests, ends, strict=True)]

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens. This thread's next `evaluate` continues from exactly those."""
        with self.lock:
            context = self._open_context()
            context.rewind(self._checked_length(length))
            self._rewinds.note(context)

    def close(self) -> None:
        """Free this context. On the loaded model itself, also stop the threads and free the weights."""
        with self.lock:
            self._context = None
            if self._owner:
                self._shared.close()
                self.speculation.forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_context(self) -> Context:
        if self._context is None:
            raise RowloomError(CLOSED)
        return self._context

    def _seen_tokens(self) -> list[int]:
        self._rewinds.forget_own()
        return self._context.tokens if self._context else []

    def _request(self, tokens: Sequence[int], outputs: int) -> Request:
        context = self._open_context()
        self._rewinds.resume(context)
        ids = self._checked(tokens, len(context.tokens))
        if not 0 <= operator.index(outputs) <= len(ids):
            raise RowloomError(f"cannot give logits for {outputs} of {len(ids)} tokens; ask for fewer")
        return Request(context, ids, outputs)

    def _checked_length(self, length: int) -> int:
        if not 0 <= operator.index(length) <= self.length:
            raise RowloomError(f"cannot rewind to {length} tokens; the context holds {self.length}")
        return length

    def _checked(self, tokens: Sequence[int], held: int) -> list[int]:
        if len(tokens) == 0:
            raise RowloomError("the prompt is empty; give at least one token")
        check_length(held + len(tokens), self)
        return token_ids(tokens, self)
