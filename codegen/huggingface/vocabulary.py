"""A checkpoint's tokenizer as GGUF metadata."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.huggingface.chat_templates import chat_templates
from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.codegen.huggingface.pre_tokenizer import pre_tokenizer_name
from rowloom.codegen.huggingface.special_tokens import special_spellings, special_tokens
from rowloom.codegen.huggingface.tokenizer_files import read_tokenizer
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.text.tokenizer import CONTROL_SPELLING

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
SPACES_TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class Token(NamedTuple):
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = -1e9


def convert_vocabulary(folder: Path, config: JsonObject, generation: JsonObject, size: int) -> Metadata:
    try:
        return _convert(folder, config, generation, size)
    except RowloomError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, StopIteration) as error:
        raise RowloomError(
            f"the tokenizer files in {folder} are malformed ({error!r}); download them again"
        ) from error


def _convert(folder: Path, config: JsonObject, generation: JsonObject, size: int) -> Metadata:
    tokenizer, options = read_tokenizer(folder)
    model = tokenizer.section("model")
    model.require({"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""})
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
    byte_level = bool(model.values) and not model.get("byte_fallback")
    if byte_level:
        tokens = {index: Token(text) for text, index in model.values["vocab"].items()}
    else:
        sentencepiece = folder / "tokenizer.model"
        tokens = _sentencepiece_tokens(sentencepiece) if sentencepiece.exists() else {}
        if len(model.get("vocab", ())) > len(tokens):  # extending a vocabulary changes only tokenizer.json
            tokens = _ranked_tokens(model, merges)
    _add_tokens(tokens, folder, tokenizer, options)
    for index, token in tokens.items():
        if type(index) is not int or index < 0:
            raise RowloomError(
                f"the tokenizer in {folder} gives {token.text!r:.80} the id {index!r:.80}; download it again"
            )
    needed = 1 + max((index for index, token in tokens.items() if token.type == TokenType.NORMAL), default=0)
    if needed > size:
        raise RowloomError(
            f"the tokenizer in {folder} has {needed} tokens and the model only {size}; "
            "use the tokenizer that came with the weights"
        )
    table = [tokens.get(index) or Token(f"[PAD{index}]", TokenType.UNUSED) for index in range(size)]
    spellings = [token.text for token in table]
    ordinary = {index for index, token in enumerate(table) if token.type == TokenType.NORMAL}

    keys: Metadata = {
        "model": "gpt2" if byte_level else "llama",
        "pre": pre_tokenizer_name(tokenizer) if byte_level else "default",
        "tokens": spellings,
        "token_type": np.array([token.type for token in table], np.int32),
    }
    if byte_level:
        keys["merges"] = merges
    else:
        keys["scores"] = np.array([token.score for token in table], np.float32)
        keys |= _space_prefix(tokenizer, options)
    keys |= special_tokens(spellings, ordinary, config, generation, tokenizer, options)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | chat_templates(folder, options)


def _sentencepiece_tokens(path: Path) -> dict[int, Token]:
    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError as error:
        raise RowloomError(f"{path} is no SentencePiece model; download it again") from error
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }

    def token(index: int) -> Token:
        kind = next((kind for kind, test in tests.items() if test(index)), TokenType.NORMAL)
        return Token(model.id_to_piece(index), kind, model.get_score(index))

    return {index: token(index) for index in range(model.vocab_size())}


def _ranked_tokens(model: JsonObject, merges: list[str]) -> dict[int, Token]:
    """SentencePiece joins the pair that gives the best-scored token, so scores follow the order of merges."""
    scores = {merge.replace(" ", ""): -rank for rank, merge in reversed(list(enumerate(merges)))}

    def token(text: str) -> Token:
        if text == model.get("unk_token"):
            return Token(text, TokenType.UNKNOWN)
        if BYTE_TOKEN.fullmatch(text):
            return Token(text, TokenType.BYTE)
        return Token(text, score=scores.get(text, -len(merges)))

    return {index: token(text) for text, index in model.values["vocab"].items()}


def _add_tokens(tokens: dict[int, Token], folder: Path, tokenizer: JsonObject, options: JsonObject) -> None:
    listed = JsonObject.read(folder / "added_tokens.json", optional=True).values
    added = {index: {"content": text} for text, index in listed.items()}
    added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", [])}
    added |= {int(key): entry for key, entry in options.section("added_tokens_decoder").values.items()}
    special = special_spellings(options)
    for index, entry in added.items():
        text = entry["content"]
        if index in tokens and tokens[index][:2] == (text, TokenType.UNKNOWN):
            continue
        if entry.get("special", text in special) or CONTROL_SPELLING.fullmatch(text):
            tokens[index] = Token(text, TokenType.CONTROL)
        else:
            tokens[index] = Token(text.replace("▁", " "), TokenType.USER_DEFINED)


def _space_prefix(tokenizer: JsonObject, options: JsonObject) -> Metadata:
    """Where SentencePiece puts a space before text."""
    normalizers = tokenizer.components("normalizer")
    if any(component["type"] != "Prepend" and component != SPACES_TO_MARKS for component in normalizers):
        raise tokenizer.unsupported("normalizer")
    metaspace = next(
        (each for each in tokenizer.components("pre_tokenizer") if each["type"] == "Metaspace"), None
    )
    if metaspace:
        scheme = (
            metaspace.get("prepend_scheme", "always") if metaspace.get("add_prefix_space", True) else "never"
        )
        if scheme not in ("first", "always", "never"):
            raise tokenizer.unsupported("pre_tokenizer")
    else:  # without a scheme, every stretch of text gets a space, even one that starts with a space
        scheme = None if tokenizer.values or options.flag("legacy", True) else "first"
    prepends = any(component["type"] == "Prepend" for component in normalizers)
    usual = prepends or scheme in ("first", "always") or not (normalizers or metaspace)
    adds_space = options.flag("add_prefix_space", usual)
    keys: Metadata = {"add_space_prefix": np.bool_(adds_space)}
    if adds_space and not prepends and scheme in ("first", "always"):
        keys["metaspace.prepend_scheme"] = scheme
    return keys
