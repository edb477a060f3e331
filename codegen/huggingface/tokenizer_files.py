"""A checkpoint's tokenizer, whichever generation of Transformers saved it."""

from pathlib import Path

from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.codegen.huggingface.pre_tokenizer import QWEN2


def read_tokenizer(folder: Path) -> tuple[JsonObject, JsonObject]:
    """tokenizer.json, which is empty if there is only a SentencePiece model, and tokenizer_config.json."""
    options = JsonObject.read(folder / "tokenizer_config.json", optional=True)
    named = JsonObject.read(folder / "special_tokens_map.json", optional=True).values
    # As in Transformers, the older file wins unless the options are recent enough to list the added tokens.
    merged = named | options.values if "added_tokens_decoder" in options.values else options.values | named
    options = JsonObject(merged, options.origin)

    if not (folder / "tokenizer.json").exists() and (folder / "merges.txt").exists():
        return _from_vocabulary_and_merges(folder, options), options
    return JsonObject.read(folder / "tokenizer.json", optional=(folder / "tokenizer.model").exists()), options


def _from_vocabulary_and_merges(folder: Path, options: JsonObject) -> JsonObject:
    """A "slow" tokenizer leaves it to its class to say how text is cut."""
    kind = options.text("tokenizer_class").removesuffix("Fast")
    if kind not in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        raise options.unsupported("tokenizer_class")
    vocabulary = JsonObject.read(folder / "vocab.json").values
    lines = (folder / "merges.txt").read_text("utf-8-sig").splitlines()
    merges = [line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#version")]
    cuts: list[object] = [
        {
            "type": "ByteLevel",
            "add_prefix_space": options.flag("add_prefix_space", False),
            "use_regex": kind == "GPT2Tokenizer",
        }
    ]
    if kind == "Qwen2Tokenizer":
        cuts.insert(
            0, {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": QWEN2}}
        )
    described = {
        "model": {"vocab": vocabulary, "merges": merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts},
    }
    return JsonObject(described, f"the tokenizer in {folder}")
