"""Turn plain text into tokens by merging pairs, with the `tokenizers` library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from rowloom.runtime.text.pre_tokenizers import PreTokenizer

SPACE_MARK = "\u2581"
UNKNOWN = "\0unknown"
LOOKUPS_PER_TOKEN = 20  # indexing one token costs about as much as this many dictionary look-ups

_VISIBLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _VISIBLE_BYTES]
BYTE_OF_LETTER = {chr(byte): bytes([byte]) for byte in _VISIBLE_BYTES} | {
    chr(256 + index): bytes([byte]) for index, byte in enumerate(_OTHER_BYTES)
}


class Subwords(ABC):
    """An encoder for the ordinary tokens of a vocabulary, given as `ids` by spelling.

    Indexing a whole vocabulary takes seconds, and a prompt can only use the tokens that occur in it. So
    each call indexes just those, until finding them has cost as much as the whole index would.
    """

    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = ids
        self._longest = max(map(len, ids), default=1)
        self._lookups_left = LOOKUPS_PER_TOKEN * len(ids)

    def encode(self, texts: list[str]) -> list[list[int]]:
        # Text repeats its chunks, so encoding each once is several times faster and needs little memory.
        chunked = [self._chunks(text) for text in texts]
        distinct = {chunk for chunks in chunked for chunk in chunks}
        encoder = self._encoder_for(distinct)
        tokens = {chunk: encoder.encode(chunk).ids for chunk in distinct}
        return [[token for chunk in chunks for token in tokens[chunk]] for chunks in chunked]

    @abstractmethod
    def decode(self, spelling: str) -> bytes:
        """The bytes that a token stands for."""

    @abstractmethod
    def _chunks(self, text: str) -> list[str]:
        """Cut text before spaces, wherever that cannot change its tokens."""

    @abstractmethod
    def _words(self, chunk: str) -> Iterable[str]:
        """The stretches that no token crosses, in the vocabulary's spelling."""

    @abstractmethod
    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        """An encoder that knows this part of the vocabulary."""

    @cached_property
    def _whole_encoder(self) -> tokenizers.Tokenizer:
        return self._encoder(self.ids)

    def _encoder_for(self, chunks: set[str]) -> tokenizers.Tokenizer:
        self._lookups_left -= LOOKUPS_PER_TOKEN * sum(map(len, chunks))
        if self._lookups_left < 0:
            return self._whole_encoder
        words = {word for chunk in chunks for word in self._words(chunk)}
        self._lookups_left -= sum(len(word) * min(len(word), self._longest) for word in words)
        if self._lookups_left < 0:
            return self._whole_encoder
        parts = (
            word[start:stop]
            for word in words
            for start in range(len(word))
            for stop in range(start + 1, min(start + self._longest, len(word)) + 1)
        )
        return self._encoder({part: self.ids[part] for part in filter(self.ids.__contains__, parts)})


class ByteLevelBpe(Subwords):
    """GPT-2's scheme: words as letters that stand for bytes, merged in the order of a list."""

    def __init__(self, ids: dict[str, int], merges: list[str], family: PreTokenizer, size: int) -> None:
        super().__init__(ids)
        self._merges = merges
        self._whole_words = family.whole_words
        self._no_token = size
        splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in family.patterns]
        self._splitter = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])

    def encode(self, texts: list[str]) -> list[list[int]]:
        # Some vocabularies lack a few control bytes, which llama.cpp leaves out too.
        return [[token for token in tokens if token != self._no_token] for tokens in super().encode(texts)]

    def decode(self, spelling: str) -> bytes:
        return b"".join(BYTE_OF_LETTER.get(letter) or utf8(letter) for letter in spelling)

    def _chunks(self, text: str) -> list[str]:
        return re.split(r"(?<=\S)(?= )", text)  # no pre-tokenizer has a word that goes on here

    def _words(self, chunk: str) -> Iterable[str]:
        return (word for word, _ in self._splitter.pre_tokenize_str(chunk))

    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        self._lookups_left -= len(self._merges)
        merges = dict.fromkeys(merge for merge in self._merges if merge.replace(" ", "", 1) in ids)
        halves = (merge.partition(" ") for merge in merges)
        pairs = [(left, right) for left, _, right in halves if left in ids and right in ids]
        model = tokenizers.models.BPE(
            ids | {UNKNOWN: self._no_token}, pairs, unk_token=UNKNOWN, ignore_merges=self._whole_words
        )
        encoder = tokenizers.Tokenizer(model)
        encoder.pre_tokenizer = self._splitter
        return encoder


class SentencePiece(Subwords):
    """Llama 2's scheme: the pair that makes the token of the best score merges first."""

    def __init__(self, ids: dict[str, int], scores: list[float], unknown: int, space_prefix: bool) -> None:
        super().__init__(ids)
        self._scores = scores
        self._prefix = SPACE_MARK if space_prefix else ""
        byte_names = (f"<0x{byte:02X}>" for byte in range(256))
        self._fallbacks = {name: ids[name] for name in byte_names if name in ids} | {UNKNOWN: unknown}
        before_space = set(re.findall(f"(?s){SPACE_MARK}(?<=(.).)", "\0".join(ids))) | {SPACE_MARK}
        self._cut = re.compile(f"(?<![{re.escape(''.join(before_space))}])(?={SPACE_MARK})")

    def decode(self, spelling: str) -> bytes:
        if spelling != UNKNOWN and spelling in self._fallbacks:
            return bytes.fromhex(spelling[3:5])
        return utf8(spelling.replace(SPACE_MARK, " "))

    def _chunks(self, text: str) -> list[str]:
        return self._cut.split(self._prefix + text.replace(" ", SPACE_MARK))

    def _words(self, chunk: str) -> Iterable[str]:
        return [chunk]

    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        # Runs of spaces share one score. Longest first makes them grow from the left, as in llama.cpp.
        order = sorted(ids, key=lambda token: (-self._scores[ids[token]], -len(token), ids[token]))
        pairs = [
            (token[:cut], token[cut:])
            for token in order
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]
        model = tokenizers.models.BPE(ids | self._fallbacks, pairs, unk_token=UNKNOWN, byte_fallback=True)
        return tokenizers.Tokenizer(model)


def utf8(spelling: str) -> bytes:
    return spelling.encode(errors="surrogateescape")
