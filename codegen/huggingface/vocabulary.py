"""A checkpoint's tokenizer and chat templates as GGUF metadata."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType
from sentencepiece import SentencePieceProcessor

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.huggingface.settings import Settings
from rowloom.codegen.huggingface.splitting import splitting_name
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.text.tokenizer import CONTROL_SPELLING

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Token(NamedTuple):
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = -1e9


def convert_vocabulary(folder: Path, config: Settings, size: int) -> Metadata:
    try:
        return _convert(folder, config, size)
    except (AttributeError, KeyError, TypeError, IndexError) as error:
        raise RowloomError(
            f"the tokenizer files in {folder} are malformed ({error!r}); download them again"
        ) from error


def _convert(folder: Path, config: Settings, size: int) -> Metadata:
    sentencepiece = folder / "tokenizer.model"
    tokenizer = Settings.read(folder / "tokenizer.json", optional=sentencepiece.exists())
    options = Settings.read(folder / "tokenizer_config.json", optional=True)
    model = tokenizer.section("model")
    model.require({"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""})
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
    byte_level = bool(model.values) and not model.get("byte_fallback")
    if byte_level:
        tokens = {index: Token(text) for text, index in model.values["vocab"].items()}
    else:
        tokens = (
            _sentencepiece_tokens(sentencepiece) if sentencepiece.exists() else _ranked_tokens(model, merges)
        )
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

    keys: Metadata = {
        "model": "gpt2" if byte_level else "llama",
        "pre": splitting_name(tokenizer) if byte_level else "default",
        "tokens": [token.text for token in table],
        "token_type": np.array([token.type for token in table], np.int32),
    }
    if byte_level:
        keys["merges"] = merges
    else:
        keys["scores"] = np.array([token.score for token in table], np.float32)
        keys["add_space_prefix"] = np.bool_(options.flag("add_prefix_space", _adds_space(tokenizer)))
    keys |= _special_tokens(table, config, tokenizer, options)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(folder, options)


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


def _ranked_tokens(model: Settings, merges: list[str]) -> dict[int, Token]:
    """SentencePiece joins the pair that gives the best-scored token, so scores follow the order of merges."""
    scores = {merge.replace(" ", ""): -rank for rank, merge in reversed(list(enumerate(merges)))}

    def token(text: str) -> Token:
        if text == model.get("unk_token"):
            return Token(text, TokenType.UNKNOWN)
        if BYTE_TOKEN.fullmatch(text):
            return Token(text, TokenType.BYTE)
        return Token(text, score=scores.get(text, -len(merges)))

    return {index: token(text) for text, index in model.values["vocab"].items()}


def _add_tokens(tokens: dict[int, Token], folder: Path, tokenizer: Settings, options: Settings) -> None:
    listed = Settings.read(folder / "added_tokens.json", optional=True).values
    added = {index: {"content": text} for text, index in listed.items()}
    added |= {entry["id"]: entry for entry in tokenizer.get("added_tokens", [])}
    added |= {int(key): entry for key, entry in options.section("added_tokens_decoder").values.items()}
    for index, entry in added.items():
        text = entry["content"]
        if index in tokens and tokens[index][:2] == (text, TokenType.UNKNOWN):
            continue
        if entry.get("special") or CONTROL_SPELLING.fullmatch(text):
            tokens[index] = Token(text, TokenType.CONTROL)
        else:
            tokens[index] = Token(text.replace("▁", " "), TokenType.USER_DEFINED)


def _adds_space(tokenizer: Settings) -> bool:
    steps = [*tokenizer.steps("normalizer"), *tokenizer.steps("pre_tokenizer")]
    prepends = (step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    return not steps or any(prepends) or any(step.get("add_prefix_space") for step in steps)


def _special_tokens(table: list[Token], config: Settings, tokenizer: Settings, options: Settings) -> Metadata:
    indices = {token.text: index for index, token in enumerate(table)}
    keys: Metadata = {}
    for role, key in ROLES.items():
        named, numbered = options.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = named["content"] if isinstance(named, dict) else named
        index = indices.get(text, numbered[0] if isinstance(numbered, list) else numbered)
        if index is not None and index in range(len(table)):
            keys[f"{key}_token_id"] = np.uint32(index)
        elif role == "eos" and text:  # no answer would ever end
            raise RowloomError(
                f"{options.origin} has the eos_token {text!r:.80}, which the vocabulary lacks; "
                "use the files that came with the weights"
            )
    templates = [step["single"] for step in tokenizer.steps("post_processor") if "single" in step]
    for role, end in (("bos", 0), ("eos", -1)):
        templated = any("SpecialToken" in template[end] for template in templates)
        default = templated if tokenizer.values else role == "bos"
        keys[f"add_{role}_token"] = np.bool_(options.flag(f"add_{role}_token", default))
    return keys


def _chat_templates(folder: Path, options: Settings) -> Metadata:
    separate = Settings.read(folder / "chat_template.json", optional=True).get("chat_template", [])
    listed: Any = options.get("chat_template", separate)
    templates = {"default": listed} if isinstance(listed, str) else {t["name"]: t["template"] for t in listed}
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    for name, path in (files | {"default": folder / "chat_template.jinja"}).items():
        if path.exists():
            try:
                templates[name] = path.read_text("utf-8-sig")
            except UnicodeDecodeError as error:
                raise RowloomError(f"{path} is not UTF-8; save it as UTF-8") from error
    keys: Metadata = {"tokenizer.chat_template": templates.pop("default")} if "default" in templates else {}
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"tokenizer.chat_template.{name}": template for name, template in templates.items()}
