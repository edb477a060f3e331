"""GGUF names the way that text is split before byte-level BPE; tokenizer.json spells it out."""

from typing import Any

from rowloom.codegen.huggingface.json_object import JsonObject

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
QWEN2 = _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_TEKKEN = _CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES

# By the components that cut text, and by whether a word in the vocabulary skips the merges.
NAMES = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


def pre_tokenizer_name(tokenizer: JsonObject) -> str:
    """The value of tokenizer.ggml.pre."""
    # llama.cpp leaves out Qwen's NFC component, which changes only decomposed accents.
    if any(component["type"] != "NFC" for component in tokenizer.components("normalizer")):
        raise tokenizer.unsupported("normalizer")
    cuts = tuple(cut for component in tokenizer.components("pre_tokenizer") if (cut := _cut(component)))
    name = NAMES.get((cuts, bool(tokenizer.section("model").get("ignore_merges"))))
    if name is None:
        raise tokenizer.unsupported("pre_tokenizer")
    return name


def _cut(component: dict[str, Any]) -> str | None:
    match component:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if component.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "unknown"
