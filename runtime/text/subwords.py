"""Turn plain text into tokens by merging pairs, with the `tokenizers` library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from rowloom.runtime.text.pre_tokenizers import PreTokenizer

SPACE_MARK = "\u2581"
UNKNOWN = "\0unknown"
LOOKUPS_PER_TOKEN = 20  # indexing one token costs about as much as this many dictionary look-ups
LARGE_VOCABULARY = 200_000  # its whole index takes some 200 MB, so only one huge text may ask for it
WINDOW = 1 << 14  # characters encoded at once, since the library takes 450 bytes for each
MARGIN = 1 << 11  # characters at a window's end, whose tokens may depend on what follows
MAX_REMEMBERED_CHUNKS = 1 << 15
MAX_REMEMBERED_LENGTH = 64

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

    _cut: re.Pattern[str]  # matches the places where cutting a text cannot change its tokens

    def __init__(self, ids: dict[str, int]) -> None:
        self.ids = ids
        self._longest = max(map(len, ids), default=1)
        self._lookups_left = LOOKUPS_PER_TOKEN * len(ids)

    def encode(self, texts: list[str]) -> list[Iterator[int]]:
        """The tokens of each text, computed as they are read."""
        texts = [self._spell(text) for text in texts]
        encoder = self._encoder_for(texts)
        return [self._tokens(text, encoder) for text in texts]

    @abstractmethod
    def decode(self, spelling: str) -> bytes:
        """The bytes that a token stands for."""

    def _spell(self, text: str) -> str:
        return text

    def _words(self, chunk: str) -> Iterable[str]:
        """The stretches that no token crosses, in the vocabulary's spelling."""
        return [chunk]

    @abstractmethod
    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        """An encoder that knows this part of the vocabulary."""

    def _chunks(self, text: str) -> Iterator[str]:
        start = 0
        for cut in self._cut.finditer(text):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def _tokens(self, text: str, encoder: tokenizers.Tokenizer) -> Iterator[int]:
        known: dict[str, list[int]] = {}  # text repeats its words, and encoding each once is much faster
        for chunk in self._chunks(text):
            if len(chunk) > MAX_REMEMBERED_LENGTH:
                yield from self._encode_in_windows(chunk, encoder)
                continue
            if chunk not in known:
                if len(known) == MAX_REMEMBERED_CHUNKS:
                    known.clear()
                known[chunk] = self._encode_chunk(chunk, encoder)
            yield from known[chunk]

    def _encode_chunk(self, chunk: str, encoder: tokenizers.Tokenizer) -> list[int]:
        return list(encoder.encode(chunk).ids)

    def _encode_in_windows(self, chunk: str, encoder: tokenizers.Tokenizer) -> Iterator[int]:
        """Text without spaces is one chunk. Each window starts at a token that the one before found."""
        shared: dict[int, int] = {}  # one int object for all uses of a token
        start, size = 0, WINDOW
        while start + size < len(chunk):
            encoding = encoder.encode(chunk[start : start + size])
            count, length = _settled(encoding, size - MARGIN)
            yield from (shared.setdefault(token, token) for token in encoding.ids[:count])
            start, size = start + length, WINDOW if count else 2 * size
        yield from self._encode_chunk(chunk[start:], encoder)

    @cached_property
    def _whole_encoder(self) -> tokenizers.Tokenizer:
        return self._encoder(self.ids)

    def _encoder_for(self, texts: list[str]) -> tokenizers.Tokenizer:
        if len(self.ids) > LARGE_VOCABULARY:
            self._lookups_left = LOOKUPS_PER_TOKEN * len(self.ids)
        self._lookups_left -= LOOKUPS_PER_TOKEN * sum(map(len, texts))
        if self._lookups_left < 0:
            return self._whole_encoder
        chunks = {chunk for text in texts for chunk in self._chunks(text)}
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


class MergeList:
    """A file's merges, in order, and the token that each one makes."""

    def __init__(self, merges: list[str], ids: dict[str, int]) -> None:
        self._merges = merges
        self._made = np.fromiter((ids.get(merge.replace(" ", "", 1), -1) for merge in merges), np.int32)

    def within(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """The pairs whose halves and result are all in this part of the vocabulary."""
        places = np.flatnonzero(np.isin(self._made, np.fromiter(ids.values(), np.int32), kind="table"))
        halves = (merge.partition(" ") for merge in dict.fromkeys(self._merges[place] for place in places))
        return [(left, right) for left, _, right in halves if left in ids and right in ids]


def _settled(encoding: tokenizers.Encoding, limit: int) -> tuple[int, int]:
    """The tokens and the characters before the last place, up to `limit`, where encoding can start anew.

    That is the start of a word. Within a word that fills the window, it is a token that starts a character.
    """
    offsets, words = encoding.offsets, encoding.word_ids
    within_word = (0, 0)
    for index in range(len(offsets) - 1, 0, -1):
        start = offsets[index][0]
        if start <= limit and start == offsets[index - 1][1]:
            if words[index] != words[index - 1]:
                return index, start
            within_word = max(within_word, (index, start))
    return within_word


class ByteLevelBpe(Subwords):
    """GPT-2's scheme: words as letters that stand for bytes, merged in the order of a list."""

    _cut = re.compile(r"(?<=\S) ")  # no pre-tokenizer has a word that goes on here

    def __init__(self, ids: dict[str, int], merges: list[str], family: PreTokenizer, size: int) -> None:
        super().__init__(ids)
        self._merges = MergeList(merges, ids)
        self._whole_words = family.whole_words
        self._no_token = size
        splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in family.patterns]
        self._splitter = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])

    def encode(self, texts: list[str]) -> list[Iterator[int]]:
        # Some vocabularies lack a few control bytes, which llama.cpp leaves out too.
        return [filter(self._no_token.__ne__, tokens) for tokens in super().encode(texts)]

    def decode(self, spelling: str) -> bytes:
        return b"".join(BYTE_OF_LETTER.get(letter) or utf8(letter) for letter in spelling)

    def _words(self, chunk: str) -> Iterable[str]:
        return (word for word, _ in self._splitter.pre_tokenize_str(chunk))

    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        model = tokenizers.models.BPE(
            ids | {UNKNOWN: self._no_token},
            self._merges.within(ids),
            unk_token=UNKNOWN,
            ignore_merges=self._whole_words,
        )
        encoder = tokenizers.Tokenizer(model)
        encoder.pre_tokenizer = self._splitter
        return encoder


class CharacterBpe(Subwords):
    """Merges of characters, with a mark for the space, and byte tokens for characters that have no token."""

    def __init__(self, ids: dict[str, int], unknown: int) -> None:
        super().__init__(ids)
        byte_names = (f"<0x{byte:02X}>" for byte in range(256))
        self._fallbacks = {name: ids[name] for name in byte_names if name in ids} | {UNKNOWN: unknown}
        before_space = set(re.findall(f"(?s){SPACE_MARK}(?<=(.).)", "\0".join(ids))) | {SPACE_MARK}
        self._cut = re.compile(f"(?<![{re.escape(''.join(before_space))}]){SPACE_MARK}")

    def decode(self, spelling: str) -> bytes:
        if spelling != UNKNOWN and spelling in self._fallbacks:
            return bytes.fromhex(spelling[3:5])
        return utf8(spelling.replace(SPACE_MARK, " "))

    def _spell(self, text: str) -> str:
        return text.replace(" ", SPACE_MARK)

    def _merging(self, ids: dict[str, int], pairs: list[tuple[str, str]]) -> tokenizers.Tokenizer:
        model = tokenizers.models.BPE(ids | self._fallbacks, pairs, unk_token=UNKNOWN, byte_fallback=True)
        return tokenizers.Tokenizer(model)


class SentencePiece(CharacterBpe):
    """Llama 2's scheme: the pair that makes the token of the best score merges first."""

    def __init__(self, ids: dict[str, int], scores: list[float], unknown: int) -> None:
        super().__init__(ids, unknown)
        self._scores = scores

    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        # Runs of spaces share one score. Longest first makes them grow from the left, as in llama.cpp.
        order = sorted(ids, key=lambda token: (-self._scores[ids[token]], -len(token), ids[token]))
        pairs = [
            (token[:cut], token[cut:])
            for token in order
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ids and token[cut:] in ids
        ]
        return self._merging(ids, pairs)


class Gemma4Bpe(CharacterBpe):
    """Gemma 4's scheme: merges in the order of a list, within a line or a run of line ends."""

    def __init__(self, ids: dict[str, int], merges: list[str], unknown: int) -> None:
        super().__init__(ids, unknown)
        self._merges = MergeList(merges, ids)
        self._cut = re.compile(rf"(?<=[^\n])\n|(?<=\n)[^\n]|{self._cut.pattern}")

    def _encode_chunk(self, chunk: str, encoder: tokenizers.Tokenizer) -> list[int]:
        if chunk.startswith("\n") and chunk in self.ids:
            return [self.ids[chunk]]
        return super()._encode_chunk(chunk, encoder)

    def _encoder(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        return self._merging(ids, self._merges.within(ids))


def utf8(spelling: str) -> bytes:
    return spelling.encode(errors="surrogateescape")
