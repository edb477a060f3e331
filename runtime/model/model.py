"""A GGUF language model, ready to run."""

import array
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.architectures import architecture_of
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import Generation, complete, reply
from rowloom.runtime.generation.sampling import Sampling
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.native.cores import thread_count
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.plan import Plan
from rowloom.runtime.nn.weights import WeightStore
from rowloom.runtime.text.chat_template import ChatTemplate, Message
from rowloom.runtime.text.tokenizer import Tokenizer

DEFAULT_BATCH = 512
MAX_BATCH = 1 << 13


class Model:
    """Weights, one context with its KV cache, and the threads that compute.

    Models are independent of one another. Calls on one model from several threads take turns.
    """

    context: int  # the most tokens that it can hold
    vocabulary: int  # the number of logits for each token
    threads: int
    prompt_threads: int  # for batches of several tokens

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
        describe = architecture_of(file)
        sizes = Hyperparameters(file, context)
        weights, plan = WeightStore(file, kernels, repack), Plan(kernels, sizes.context, batch)
        network = Network(sizes, weights, plan)
        describe(network)
        sizes.refuse_unread()
        weights.refuse_unused()

        self.path = file.path
        self.kernels = kernels
        self.context, self.vocabulary, self.threads = sizes.context, network.vocabulary, thread_count(threads)
        self.prompt_threads = thread_count(self.threads if prompt_threads is None else prompt_threads)
        self._chat_template = _read_chat_template(file, self.vocabulary)
        self._memory = weights.fill(self.threads, progress)
        self._tokens: list[int] = []
        self.lock = threading.RLock()
        pools = {count: ThreadPool(kernels.library, count) for count in {self.threads, self.prompt_threads}}
        plan.finish(pools[self.threads], pools[self.prompt_threads])
        self._plan: Plan | None = plan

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
        trained for. `repack` copies each matrix to its fastest layout, and calls `progress` with each share
        of that work that is done. Prompts are evaluated `batch` tokens at a time, on
        `prompt_threads` if given.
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
        return self._tokens.copy()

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
            plan = self._plan
            if plan is None:
                raise RowloomError("the model is closed; load it again")
            ids = self._checked(tokens, len(self._tokens))
            if not 0 <= operator.index(outputs) <= len(ids):
                raise RowloomError(f"cannot give logits for {outputs} of {len(ids)} tokens; ask for fewer")
            logits = np.empty((outputs, self.vocabulary), np.float32)
            written = 0
            for start in range(0, len(ids), plan.batch):
                batch = ids[start : start + plan.batch]
                wanted = max(0, start + len(batch) - (len(ids) - outputs)) - written
                address = logits[written:].ctypes.data
                plan.run(batch.buffer_info()[0], len(batch), len(self._tokens), address, wanted)
                self._tokens += batch
                written += wanted
            return logits

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens of the context."""
        with self.lock:
            if not 0 <= length <= len(self._tokens):
                raise RowloomError(f"cannot rewind to {length} tokens; the context holds {len(self._tokens)}")
            del self._tokens[length:]

    def close(self) -> None:
        """Stop the threads and free the memory, once any call in another thread has returned."""
        with self.lock:
            if self._plan:
                self._plan.close()
            self._plan, self._memory, self._tokens = None, [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, tokens: Sequence[int], held: int) -> "array.array[int]":
        if len(tokens) == 0:
            raise RowloomError("the prompt is empty; give at least one token")
        if held + len(tokens) > self.context:
            raise RowloomError(
                f"{held + len(tokens)} tokens are too many for the context of {self.context}; "
                "shorten the prompt, or raise the context (-c)"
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
        return array.array("i", ids)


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
