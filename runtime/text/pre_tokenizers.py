"""How each family of byte-level BPE vocabularies cuts text into words, by its `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the words that the one before left
    whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# Like llama.cpp, these tell case in ASCII only.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "gpt-2 phi-2 mpt olmo": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer((_words(r"\p{N}{1,3}"),), True, True),
    "smaug-bpe dbrx": PreTokenizer((_words(r"\p{N}{1,3}"),)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer((_words(r"\p{N}"),)),
    "qwen35": PreTokenizer((_words(r"\p{N}", r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_cased_words("", r"\p{N}"),), True, True),
    "gpt-4o": PreTokenizer((_cased_words(f"(?:{_CONTRACTION})?", r"\p{N}{1,3}"),)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
