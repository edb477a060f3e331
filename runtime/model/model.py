"""A GGUF language model, ready to run."""

import copy
import operator
import os
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import Generation, complete, reply
from rowloom.runtime.generation.sampling import Sampling
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.context import Context
from rowloom.runtime.model.engine import Engine, Pools, Request
from rowloom.runtime.model.shared import CLOSED, Shared
from rowloom.runtime.native.cores import thread_count
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.chat_template import ChatTemplate, Message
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
    ) -> None:
        """Use `Model.load`."""
        if not 1 <= batch <= MAX_BATCH:
            raise RowloomError(f"cannot work in batches of {batch} tokens; choose 1 to {MAX_BATCH}")
        weights = WeightStore(file, kernels, repack)
        engine = Engine(file, weights, kernels, context, batch)

        self.path = file.path
        self.kernels = kernels
        self.context, self.trained_context = engine.sizes.context, engine.sizes.trained_context
        self.vocabulary, self.batch, self.threads = (
            engine.vocabulary,
            engine.plan.batch,
            thread_count(threads),
        )
        self.prompt_threads = thread_count(self.threads if prompt_threads is None else prompt_threads)
        self._chat_template = _read_chat_template(file, self.vocabulary)
        weights.fill(self.threads, progress)
        pools = {count: ThreadPool(kernels.library, count) for count in {self.threads, self.prompt_threads}}
        self._shared = Shared(engine, Pools(pools[self.threads], pools[self.prompt_threads]))
        self._begin(engine.new_context(), owner=True)

    def _begin(self, context: Context, owner: bool) -> None:
        self._context: Context | None = context
        self._owner = owner  # of the weights and threads
        # The tokens that each thread has rewound to, until it continues from them or looks at the context.
        self._rewound: WeakKeyDictionary[threading.Thread, list[int]] = WeakKeyDictionary()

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
    ) -> Self:
        """Load a GGUF file, or any one shard of a split model. An open `GgufFile` is taken over and closed.

        `threads` defaults to the usable performance cores, and `context` to the length that the model was
        trained for, which is also its limit. `repack` copies each matrix to its fastest layout, and calls
        `progress` with each share of that work that is done. Prompts are evaluated `batch` tokens at a
        time, on `prompt_threads` if given.
        """
        with path if isinstance(path, GgufFile) else GgufFile.open(path) as file:
            return cls(file, kernels, threads, context, repack, batch, progress, prompt_threads)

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
    def room(self) -> int:
        """How many tokens one call can append and still give the logits that appending them singly would."""
        turn = self._shared.engine.turning_length
        return (min(turn, self.context) if turn and self.length < turn else self.context) - self.length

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
        **sampling: Any,
    ) -> Generation:
        """Continue a prompt, with no chat template. `sampling` holds fields of `Sampling`."""
        return complete(self, prompt, Sampling(**sampling), max_tokens, stop)

    def chat(
        self,
        messages: Sequence[Message],
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        **sampling: Any,
    ) -> Generation:
        """Write the assistant's answer to messages, each with a "role" and a "content"."""
        return reply(self, messages, Sampling(**sampling), max_tokens, stop)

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
            self._rewound[threading.current_thread()] = context.tokens.copy()

    def close(self) -> None:
        """Free this context. On the loaded model itself, also stop the threads and free the weights."""
        with self.lock:
            self._context = None
            if self._owner:
                self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_context(self) -> Context:
        if self._context is None:
            raise RowloomError(CLOSED)
        return self._context

    def _seen_tokens(self) -> list[int]:
        if self._rewound:
            self._rewound.pop(threading.current_thread(), None)
        return self._context.tokens if self._context else []

    def _request(self, tokens: Sequence[int], outputs: int) -> Request:
        context = self._open_context()
        if self._rewound:
            rewound = self._rewound.pop(threading.current_thread(), None)
            if rewound is None:  # this thread carries on for the one that rewound
                self._rewound.clear()
            else:
                context.replace_tokens(rewound)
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
        if held + len(tokens) > self.context:
            fits_training = held + len(tokens) <= self.trained_context
            way_out = (
                "or raise the context (-c)"
                if fits_training
                else f"as the model was trained for {self.trained_context}"
            )
            raise RowloomError(
                f"{held + len(tokens)} tokens are too many for the context of {self.context}; "
                f"shorten the prompt, {way_out}"
            )
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise RowloomError("tokens must be integers; `tokenize` turns text into them") from None
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise RowloomError(
                    f"there is no token {token}; the vocabulary has ids 0 to {self.vocabulary - 1}"
                )
        return ids


def _read_chat_template(file: GgufFile, vocabulary: int) -> ChatTemplate | None:
    if file.text("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return None
    tokenizer = Tokenizer.from_gguf(file)
    if len(tokenizer) > vocabulary:
        raise file.error(
            f"the tokenizer has {len(tokenizer)} tokens and the embeddings only {vocabulary}; "
            "convert the model again"
        )
    return ChatTemplate.from_gguf(file, tokenizer)
