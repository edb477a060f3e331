"""Small vocabularies, and a model that recites, for tests of everything around the arithmetic."""

import copy
import functools
import json
import threading

import numpy as np
import tokenizers

from rowloom.runtime.generation.drafting.speculation import Speculation
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.text.chat_template import ChatTemplate
from rowloom.runtime.text.tokenizer import Tokenizer

CORPUS = (
    "Hello there, it's the 12345th time that they're weaving; I'LL weave 2024 rows/day...\n\n"
    "    def loom(x): return x['a'] + 1000 == 33333  # ----- $$ <b>\r\n\t"
    "Привет, мир. 日本語のテキスト, café, naïve, CamelCaseWords 🦙🦙 user assistant system "
)
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "[INST]"]
USER_DEFINED = ["<think>", "</think>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def train(byte_level):
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Trained on whole lines, so that merges cross the cuts of every pre-tokenizer and expose a wrong one.
    if byte_level:
        learner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, max_token_length=8, show_progress=False
    )
    learner.train_from_iterator([CORPUS if byte_level else CORPUS.replace(" ", "▁")], trainer)
    model = json.loads(learner.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def vocabulary(pre=None, **changes):
    """The tokenizer.ggml keys of SentencePiece, or of byte-level BPE with this pre-tokenizer."""
    words, merges = train(byte_level=pre is not None)
    byte_tokens = [] if pre else [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = CONTROLS + USER_DEFINED + byte_tokens + words
    types = [3] * len(CONTROLS) + [4] * len(USER_DEFINED) + [6] * len(byte_tokens) + [1] * len(words)
    keys = {"tokens": tokens, "token_type": types, "bos_token_id": 1, "eos_token_id": 2}
    if pre:
        keys |= {"model": "gpt2", "pre": pre, "merges": merges}
    else:
        keys |= {"model": "llama", "scores": [-float(token) for token in range(len(tokens))]}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()}


def tokenizer_of(metadata):
    return Tokenizer.from_gguf(GgufFile(["tiny.gguf"], metadata, {}))


def vocabulary_with(added, **changes):
    """A byte-level vocabulary with further tokens at its end: their types by their spellings."""
    keys = vocabulary("qwen2", **changes)
    keys["tokenizer.ggml.tokens"] += added.keys()
    keys["tokenizer.ggml.token_type"] += added.values()
    return keys


class Reciter:
    """Answers each prompt with the next of its scripts, and records what it was asked to evaluate.

    It has a clock, which a step advances by `cost` of its number of tokens. "<unk>" in a script is a Ctrl-C.
    """

    batch, batch_invariant, trained_context = 512, True, 10_000

    def __init__(self, *scripts, keys=None, context=200, speculation=None, cost=lambda tokens: 1):
        self.tokenizer = tokenizer_of(keys or vocabulary("qwen2"))
        self.chat_template = ChatTemplate(CHATML, self.tokenizer)
        self.speculation = speculation or Speculation()
        self.context, self.vocabulary, self.cost = context, len(self.tokenizer), cost
        self.lock = threading.RLock()
        self.batches, self.seconds = [], 0.0
        self._scripts, self._text, self._tokens = iter(scripts), [], []

    tokens = property(lambda self: self._tokens.copy())
    length = evaluated = property(lambda self: len(self._tokens))
    room = property(lambda self: self.context - self.length)

    def evaluate(self, tokens, outputs=1):
        script = self.tokenizer.encode(next(self._scripts) + "<|im_end|>", add_bos=False) if outputs else []
        self._text = [*self._tokens, *tokens, *script]
        return self._append(tokens, outputs)

    def evaluate_many(self, parts):
        self.seconds += self.cost(sum(len(tokens) for _, tokens, _ in parts))
        return [sequence._append(tokens, outputs) for sequence, tokens, outputs in parts]

    def _append(self, tokens, outputs):
        self._tokens += tokens
        self.batches.append(list(tokens))
        assert self.room >= 0
        coming = self._text[self.length - outputs + 1 :][:outputs]
        if outputs and self.tokenizer.spellings[coming[0]] == "<unk>":
            raise KeyboardInterrupt
        logits = np.zeros((outputs, self.vocabulary), np.float32)
        logits[range(len(coming)), coming] = 50
        return logits

    def rewind(self, length):
        del self._tokens[length:]

    def fork(self):
        twin = copy.copy(self)
        twin._tokens = self.tokens
        return twin

    def close(self):
        self._tokens = []
