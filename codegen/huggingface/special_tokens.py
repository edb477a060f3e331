"""Which tokens begin a text, end an answer and so on, as GGUF metadata without the tokenizer's prefix."""

from typing import Any

import numpy as np

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.runtime.errors import RowloomError

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# llama.cpp ends an answer at these even if no key names them.
KNOWN_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")


def special_tokens(
    spellings: list[str],
    ordinary: set[int],
    config: JsonObject,
    generation: JsonObject,
    tokenizer: JsonObject,
    options: JsonObject,
) -> Metadata:
    """`ordinary` are the tokens that merges can make."""
    indices = {text: index for index, text in enumerate(spellings)}
    named_ids: dict[str, int] = {}
    for role, key in ROLES.items():
        text = _spelling(options.get(f"{role}_token"))
        numbered = _ids(generation, role, len(spellings)) or _ids(config, role, len(spellings))
        index = indices.get(text, next(iter(numbered), None))
        if index is not None:
            named_ids[key] = index
        elif role == "eos" and text:  # no answer would ever end
            raise RowloomError(
                f"{options.origin} has the eos_token {text!r:.80}, which the vocabulary lacks; "
                "use the files that came with the weights"
            )
    ends = _ids(generation, "eos", len(spellings))
    # Transformers then ignores config.json, where a default id may have been left on an ordinary token.
    ends += [end for end in _ids(config, "eos", len(spellings)) if not ends or end not in ordinary]
    keys: Metadata = {f"{key}_token_id": np.uint32(index) for key, index in named_ids.items()}
    keys |= _end_tokens([named_ids["eos"], *ends] if "eos" in named_ids else ends, spellings)

    templates = [
        component["single"] for component in tokenizer.components("post_processor") if "single" in component
    ]
    for role, end in (("bos", 0), ("eos", -1)):
        templated = any("SpecialToken" in template[end] for template in templates)
        default = templated if tokenizer.values else role == "bos"
        keys[f"add_{role}_token"] = np.bool_(options.flag(f"add_{role}_token", default))
    return keys


def special_spellings(options: JsonObject) -> set[str]:
    named = [options.get(f"{role}_token") for role in ROLES]
    return {_spelling(token) for token in [*named, *options.get("additional_special_tokens", [])] if token}


def _spelling(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _ids(settings: JsonObject, role: str, size: int) -> list[int]:
    """One id or a list of them. An id such as -1, which the model cannot emit, stands for none."""
    value = settings.get(f"{role}_token_id", [])
    ids = value if isinstance(value, list) else [value]
    if any(type(index) not in (int, float) or index % 1 for index in ids):
        raise settings.invalid(f"{role}_token_id", "a token's id, or a list of them")
    return [int(index) for index in ids if 0 <= index < size]


def _end_tokens(ends: list[int], spellings: list[str]) -> Metadata:
    """The first is the EOS. llama.cpp has keys for two more, and rowloom reads the whole list."""
    ends = list(dict.fromkeys(ends))
    keys: Metadata = {"eos_token_id": np.uint32(ends[0])} if ends else {}
    if len(ends) > 1:
        keys["eos_token_ids"] = np.array(ends, np.int32)
    unknown = [end for end in ends[1:] if spellings[end] not in KNOWN_ENDS]
    # The EOT comes last, as llama.cpp also writes that token to close a turn.
    for key, end in zip(("eom_token_id", "eot_token_id"), unknown, strict=False):
        keys[key] = np.uint32(end)
    return keys
