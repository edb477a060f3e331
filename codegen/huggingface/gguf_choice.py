"""Which of a repository's GGUF files is the model that was asked for."""

import re
from pathlib import PurePosixPath

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import SHARD_NAME

USUAL_QUANTS = ("Q4_K_M", "Q8_0")
NEVER_A_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix\.gguf$")
# Quantisations that an importance matrix improves. Such a model's name may say that it had one.
CALIBRATED = re.compile(r"(?<![a-z0-9])i?q[1-6]_")
# Words in the names of files that accompany a model: drafters, encoders, adapters and calibration data.
SIDE_WORDS = frozenset(
    ["mtp", "draft", "drafter", "dflash", "dspark", "eagle", "eagle3", "imatrix", "lora", "adapter"]
    + ["projector", "vision", "encoder", "vocoder", "tokenizer", "vocab"]
)


def choose_gguf(repository: str, files: list[str], quant: str | None) -> str | None:
    """The file of that quantisation, or of a usual one. None if the repository has no GGUF model."""
    first_shards = [name for name in files if name.endswith(".gguf") and not _is_later_shard(name)]
    models = [name for name in first_shards if not is_side_file(repository, name)]
    if not models and (not first_shards or "config.json" in files):
        return None
    if quant is None and len(models) == 1:
        return models[0]
    for wanted in [quant] if quant else USUAL_QUANTS:
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        if matches := [name for name in models if pattern.search(name)]:
            return min(matches, key=lambda name: (len(SIDE_WORDS.intersection(_words(name))), len(name)))
    raise RowloomError(
        f"{repository} has no {quant or ' or '.join(USUAL_QUANTS)} model; "
        f"give {repository}:FILE with one of {', '.join(models or first_shards)}"
    )


def is_side_file(repository: str, name: str) -> bool:
    """A word such as MTP may also be in the model's own name. The repository's name then has it too."""
    name = name.lower()
    if CALIBRATED.search(name):
        name = re.sub(r"[._-]imatrix", "", name)
    if NEVER_A_MODEL.search(name):
        return True
    own, words = _words(repository.partition("/")[2]), _words(name)
    first_words = {*words[:1], *_words(PurePosixPath(name).name)[:1]} - set(own[:1])
    return bool(SIDE_WORDS & first_words or SIDE_WORDS.intersection(words).difference(own))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _is_later_shard(name: str) -> bool:
    shard = SHARD_NAME.fullmatch(name)
    return shard is not None and int(shard["number"]) > 1
