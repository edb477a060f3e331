"""Find the GGUF file that `-m` names."""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

from rowloom.codegen.huggingface.gguf_choice import choose_gguf, is_side_file
from rowloom.codegen.huggingface.names import ON_HUB
from rowloom.codegen.system.atomic import write_whole
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.paths import user_path
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME
from rowloom.runtime.native.version import source_digest

DEFAULT_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TYPE = "Q6_0_R4"  # of a model that is converted from safetensors
# The code that decides the bytes of a converted model.
CONVERTER = (
    "codegen.convert",
    "codegen.files",
    "codegen.huggingface",
    "codegen.quantize",
    "runtime.gguf",
    "runtime.text",
    "schedules",
)


def resolve_model(spec: str | os.PathLike[str] | None) -> Path:
    """A local file, else OWNER/NAME[:QUANT] or OWNER/NAME/FILE.gguf on the Hub. None is the default model.

    A name on the Hub is looked up once. From then on it means the same file, and needs no network.
    """
    name = DEFAULT_REPOSITORY if spec is None else os.fspath(spec)
    remote = ON_HUB.fullmatch(name)
    if spec is not None and (not remote or not isinstance(spec, str) or _looks_local(name, remote)):
        return _local_file(user_path(name))
    assert remote

    repository, quant = remote["repository"], remote["quant"]
    if repository == DEFAULT_REPOSITORY and not remote["file"]:
        return _converted(repository, quant)
    record = cache_dir() / "models" / f"{quote(name, safe='')}.json"
    paths = _recall(remote, record) or _look_up(remote, record)
    return _converted(repository, quant) if paths[0].parent == record.parent else paths[0]


def _looks_local(name: str, remote: re.Match[str]) -> bool:
    """Whether this is a path, even a mistyped one, which is nothing to ask a server about."""
    if os.path.lexists(name):
        return True
    if ":" in name:
        return False
    return name.endswith(".gguf") and (not remote["file"] or os.path.isdir(remote["owner"]))


def _local_file(path: Path) -> Path:
    if path.is_dir():
        raise RowloomError(f"{path} is a folder; give a GGUF file, or make one with `codegen convert`")
    if not path.exists():
        raise RowloomError(f"{path}: no such file; give a GGUF file, or a Hugging Face OWNER/NAME[:QUANT]")
    return path


def _recall(remote: re.Match[str], record: Path) -> list[Path] | None:
    """The files that a name stood for last time, if it still can."""
    try:
        paths = [Path(name) for name in json.loads(record.read_text())]
    except (FileNotFoundError, ValueError, TypeError):
        return None
    if not paths or paths[0].parent == record.parent:  # a conversion, which is made again if need be
        return paths
    if not remote["file"] and is_side_file(remote["repository"], paths[0].name):
        return None  # an earlier version could choose one
    return paths if all(path.is_file() for path in paths) else None


def _look_up(remote: re.Match[str], record: Path) -> list[Path]:
    from rowloom.codegen.huggingface import hub

    repository, quant = remote["repository"], remote["quant"]
    name = remote["file"] or choose_gguf(repository, hub.list_files(repository), quant)
    paths = hub.download_gguf(repository, name) if name else [_converted(repository, quant)]
    record.parent.mkdir(parents=True, exist_ok=True)
    write_whole(record, json.dumps([str(path.absolute()) for path in paths]).encode())
    return paths


def _converted(repository: str, quant: str | None) -> Path:
    """The repository's weights as a GGUF file in the cache, made by this version of the converter."""
    type = (quant or DEFAULT_TYPE).upper()
    path = cache_dir() / "models" / f"{repository.replace('/', '--')}-{type}.gguf"
    if not _is_current(path, type):
        from filelock import FileLock

        from rowloom.codegen.convert import convert
        from rowloom.codegen.files.mixes import find_mix

        find_mix(type)  # refuses an unknown type before a lock file is named after it
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not _is_current(path, type):  # unless another process has just made it
                convert(repository, path, type, force=True)
                write_whole(path.with_suffix(".stamp"), _stamp(path, type))
    return path


def _is_current(path: Path, type: str) -> bool:
    try:
        return path.with_suffix(".stamp").read_bytes() == _stamp(path, type)
    except FileNotFoundError:
        return False


def _stamp(path: Path, type: str) -> bytes:
    """Changes with the converter, with a user's format, and when anything else cuts or rewrites the file."""
    status, definition = path.stat(), TYPES_BY_NAME[type].definition if type in TYPES_BY_NAME else None
    return f"{source_digest(*CONVERTER)} {definition} {status.st_size} {status.st_mtime_ns}\n".encode()
