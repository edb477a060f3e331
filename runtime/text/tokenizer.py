"""Text to tokens and back, from a GGUF file's vocabulary."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Self

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.header import DAMAGED
from rowloom.runtime.text.end_tokens import END_NAMES, END_SPELLINGS, end_tokens
from rowloom.runtime.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from rowloom.runtime.text.subwords import SPACE_MARK, ByteLevelBpe, Gemma4Bpe, SentencePiece, Subwords, utf8

SCHEMES = ("llama", "gpt2", "gemma4")
MAX_VOCABULARY = 1 << 20
MAX_TOKEN_LENGTH = 1 << 11

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
CONTROL_SPELLING = re.compile(r"<[|｜].*[|｜]>|<start_of_turn>")
NOT_UNICODE = re.compile("[\ud800-\udfff]")
ASCII_SPACE = " \t\n\v\f\r"

Fragment = str | int  # plain text, or a token


class Tokenizer:
    """SentencePiece and byte-level BPE, with the same tokens as llama.cpp.

    Control tokens, such as `<|im_end|>`, give a prompt its structure. `ends` are those that end an answer,
    and `suppressed` those that the file forbids in one. User-defined tokens, such as `<think>`, are
    text that always makes one token.
    """

    def __init__(self, file: GgufFile) -> None:
        scheme = file.text("tokenizer.ggml.model")
        if scheme not in SCHEMES:
            raise file.error(f"the tokenizer {scheme[:80]!r} is not supported, only {', '.join(SCHEMES)}")
        self.spellings = _spellings(file)
        self._types = _per_token(file, "token_type", [NORMAL] * len(self))
        ids = dict(zip(self.spellings, itertools.count()))
        ids.pop("", None)
        if NOT_UNICODE.search("".join(ids)):
            ids = {spelling: token for spelling, token in ids.items() if not NOT_UNICODE.search(spelling)}

        sentence_piece = scheme == "llama"
        self.bos = self._named_token(file, "bos", 1 if sentence_piece else None)
        self.eos = self._named_token(file, "eos", 2 if sentence_piece else None)
        self.ends = end_tokens(self._named_ends(file), ids, lambda token: self._types[token] == CONTROL)
        self.suppressed = self._listed_tokens(file, "suppress_tokens")
        self.controls, self.user_defined = self._take_special_tokens(ids)
        self._strips_after = self._tokens_that_strip(file)

        self.adds_space = sentence_piece and file.flag("tokenizer.ggml.add_space_prefix", True)
        self._prepend_scheme = file.text("tokenizer.ggml.metaspace.prepend_scheme", "")
        self._subwords: Subwords
        if scheme == "gpt2":
            family, merges = _pre_tokenizer(file), file.array("tokenizer.ggml.merges", str)
            self._subwords, usual_bos = ByteLevelBpe(ids, merges, family, len(self)), family.adds_bos
        else:
            unknown, usual_bos = self._named_token(file, "unknown") or 0, True
            if sentence_piece:
                self._subwords = SentencePiece(ids, _per_token(file, "scores", [0.0] * len(self)), unknown)
            else:
                self._subwords = Gemma4Bpe(ids, file.array("tokenizer.ggml.merges", str), unknown)
        # Gemma 4 needs its BOS, which early files wrongly turn off.
        self.adds_bos = scheme == "gemma4" or file.flag("tokenizer.ggml.add_bos_token", usual_bos)

    @classmethod
    def from_gguf(cls, file: GgufFile) -> Self:
        return cls(file)

    def __len__(self) -> int:
        return len(self.spellings)

    def encode(self, text: str, add_bos: bool = True, parse_special: bool = True) -> list[int]:
        """Tokenize as llama-tokenize does, except that a BOS is never doubled and no EOS is added.

        `add_bos` starts with a BOS if the model wants one. Without `parse_special`, the spelling of a
        control token is text like any other.
        """
        return list(self.encode_lazily(text, add_bos, parse_special))

    def encode_lazily(self, text: str, add_bos: bool = True, parse_special: bool = True) -> Iterator[int]:
        """Like `encode`, for a reader that may want only the first tokens."""
        check_unicode(text)
        return self.encode_fragments(self.split_controls(text) if parse_special else [text], add_bos)

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize text that goes on from other text, so that neither a BOS nor a space comes before it."""
        check_unicode(text)
        return list(self.encode_fragments(self.split_controls(text), add_bos=False, continues=True))

    def split_controls(self, text: str) -> list[Fragment]:
        return self._split([text], self.controls)

    def encode_fragments(
        self, fragments: list[Fragment], add_bos: bool = True, continues: bool = False
    ) -> Iterator[int]:
        """Tokenize a mix of tokens and plain text. The text yields no control token."""
        fragments = self._split(fragments, self.user_defined)
        texts = [
            part if continues and index == 0 else self._prefixed(part, index == 0)
            for index, part in enumerate(fragments)
            if isinstance(part, str)
        ]
        encoded = iter(self._subwords.encode(texts))
        if add_bos and self.adds_bos and self.bos is not None and fragments[:1] != [self.bos]:
            fragments.insert(0, self.bos)
        return itertools.chain.from_iterable(
            next(encoded) if isinstance(part, str) else [part] for part in fragments
        )

    def piece(self, token: int, special: bool = False) -> bytes:
        """A token's bytes, which may be part of a character. A control token has none unless `special`."""
        if not 0 <= token < len(self):
            raise RowloomError(f"there is no token {token}; the vocabulary has ids 0 to {len(self) - 1}")
        spelling = self.spellings[token]
        if spelling in self.controls:
            return utf8(spelling) if special else b""
        if spelling in self.user_defined:
            return utf8(spelling)
        return self._subwords.decode(spelling) if self.is_ordinary(token) else b""

    def is_ordinary(self, token: int) -> bool:
        """Whether merges can make it, unlike special tokens and padding."""
        return self._types[token] in (NORMAL, BYTE)

    def stream(self, tokens: Iterable[int], special: bool = False) -> Iterator[str]:
        """Text as the tokens arrive, in whole characters."""
        return codecs.iterdecode((self.piece(token, special) for token in tokens), "utf-8", "replace")

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        """The text of the tokens, with the space that SentencePiece puts before a text."""
        return "".join(self.stream(tokens, special))

    def _named_token(self, file: GgufFile, name: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{name}_token_id"
        if file.metadata.get(key) in (None, -1, (1 << 32) - 1):
            return default if default is not None and default < len(self) else None
        return file.integer(key, maximum=len(self) - 1)

    def _listed_tokens(self, file: GgufFile, name: str) -> list[int]:
        return [token for token in file.array(f"tokenizer.ggml.{name}", int, []) if 0 <= token < len(self)]

    def _named_ends(self, file: GgufFile) -> list[int]:
        named = [self.eos, *(self._named_token(file, name) for name in END_NAMES)]
        return [token for token in named if token is not None] + self._listed_tokens(file, "eos_token_ids")

    def _prefixed(self, text: str, is_first: bool) -> str:
        """SentencePiece puts a space before each stretch of text. Transformers' Metaspace has more rules."""
        scheme = self._prepend_scheme
        wanted = scheme == "always" or (scheme == "first" and is_first)
        if self.adds_space and (not scheme or (wanted and not text.startswith((" ", SPACE_MARK)))):
            return f" {text}"
        return text

    def _take_special_tokens(self, ids: dict[str, int]) -> tuple[dict[str, int], dict[str, int]]:
        """Move the control and the user-defined tokens out of `ids`, where merges could reach them."""
        controls: dict[str, int] = {}
        user_defined: dict[str, int] = {}
        marked = [token for token, kind in enumerate(self._types) if UNKNOWN <= kind <= USER_DEFINED]
        # Other ends may be ordinary text, such as a line end.
        unmarked = [end for end in self.ends if end == self.eos or self.spellings[end] in END_SPELLINGS]
        for token in [*marked, *unmarked]:
            spelling = self.spellings[token]
            if ids.pop(spelling, None) is not None:
                plain = self._types[token] == USER_DEFINED and not CONTROL_SPELLING.fullmatch(spelling)
                (user_defined if plain and token not in self.ends else controls)[spelling] = token
        return controls, user_defined

    def _tokens_that_strip(self, file: GgufFile) -> set[str]:
        """Phi-3's special tokens swallow the white space after them. GGUF has no key to say so."""
        if not re.search("phi-?3", file.text("general.name", "").lower()):
            return set()
        return {*self.controls, *self.user_defined} - {"<unk>", "<s>", "<|endoftext|>"}

    def _split(self, fragments: list[Fragment], tokens: dict[str, int]) -> list[Fragment]:
        """Cut the given tokens out of the text fragments, the longest first."""
        text = "".join(part for part in fragments if isinstance(part, str))
        letters = set(text)
        present = [spelling for spelling in tokens if letters.issuperset(spelling) and spelling in text]
        for spelling in sorted(present, key=lambda spelling: -len(utf8(spelling))):
            fragments = list(self._cut(fragments, spelling, tokens[spelling]))
        return [part for part in fragments if part != ""]

    def _cut(self, fragments: list[Fragment], spelling: str, token: int) -> Iterator[Fragment]:
        swallowed = ASCII_SPACE if spelling in self._strips_after else ""
        for fragment in fragments:
            if isinstance(fragment, int):
                yield fragment
                continue
            first, *others = fragment.split(spelling)
            yield first
            for other in others:
                yield from (token, other.lstrip(swallowed))


def check_unicode(text: str) -> None:
    if found := NOT_UNICODE.search(text):
        raise RowloomError(f"the text is not valid Unicode at character {found.start()}; give it as UTF-8")


def _spellings(file: GgufFile) -> list[str]:
    spellings = file.array("tokenizer.ggml.tokens", str)
    if not 1 <= len(spellings) <= MAX_VOCABULARY:
        raise file.error(f"the vocabulary has {len(spellings)} tokens, not 1 to {MAX_VOCABULARY}; {DAMAGED}")
    if max(map(len, spellings)) > MAX_TOKEN_LENGTH:
        raise file.error(f"a token is longer than the limit of {MAX_TOKEN_LENGTH} characters; {DAMAGED}")
    return spellings


def _per_token(file: GgufFile, name: str, default: list[float]) -> list[float]:
    values = file.metadata.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(values, list) or len(values) < len(default) or isinstance(values[0], str):
        raise file.error(f"tokenizer.ggml.{name} does not hold a number for each token; {DAMAGED}")
    return values[: len(default)]


def _pre_tokenizer(file: GgufFile) -> PreTokenizer:
    name = file.text("tokenizer.ggml.pre", "default")
    if name not in PRE_TOKENIZERS:
        raise file.error(
            f"the pre-tokenizer {name[:80]!r} is not supported; run this model through the llama.cpp adapter"
        )
    return PRE_TOKENIZERS[name]
