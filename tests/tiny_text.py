"""Small vocabularies, and a model that recites, for tests of everything around the arithmetic."""

import functools
import json
import threading

import numpy as np
import tokenizers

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


class Reciter:
    """Answers each prompt with the next of its scripts, and records what it was asked to evaluate."""

    def __init__(self, *scripts, pre="qwen2", context=200):
        self.tokenizer = tokenizer_of(vocabulary(pre))
        self.chat_template = ChatTemplate(CHATML, self.tokenizer)
        self.context = context
        self.lock = threading.RLock()
        self.tokens = []
        self.batches = []
        self._scripts = iter(scripts)
        self._coming = []
        self._said = None

    def evaluate(self, tokens):
        if list(tokens) != [self._said]:
            self._coming = self.tokenizer.encode(next(self._scripts) + "<|im_end|>", add_bos=False)
        self.tokens += tokens
        self.batches.append(list(tokens))
        assert len(self.tokens) <= self.context
        self._said = self._coming.pop(0)
        if self.tokenizer.spellings[self._said] == "<unk>":
            raise KeyboardInterrupt
        return 50 * np.eye(1, len(self.tokenizer), self._said, np.float32)

    def rewind(self, length):
        del self.tokens[length:]
