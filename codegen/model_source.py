"""Find the GGUF file that `-m` names."""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

from rowloom.codegen.huggingface.names import ON_HUB
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.paths import user_path
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import tensor_type

DEFAULT_REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TYPE = "Q6_0_R4"  # of a model that is converted from safetensors


def resolve_model(spec: str | os.PathLike[str] | None) -> Path:
    """A local file, else OWNER/NAME[:QUANT] or OWNER/NAME/FILE.gguf on the Hub. None is the default model.

    A name on the Hub is looked up once. From then on it means the same file, and needs no network.
    """
    name = DEFAULT_REPOSITORY if spec is None else os.fspath(spec)
    remote = ON_HUB.fullmatch(name)
    if spec is not None and (not remote or not isinstance(spec, str) or _looks_local(name, remote)):
        return _local_file(user_path(name))
    assert remote

    record = cache_dir() / "models" / f"{quote(name, safe='')}.json"
    return _recall(record) or _fetch(remote, record)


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


def _recall(record: Path) -> Path | None:
    try:
        paths = [Path(name) for name in json.loads(record.read_text())]
    except (FileNotFoundError, ValueError):
        return None
    return paths[0] if all(path.is_file() for path in paths) else None


def _fetch(remote: re.Match[str], record: Path) -> Path:
    from filelock import FileLock

    from rowloom.codegen.huggingface import hub

    repository, quant = remote["repository"], remote["quant"]
    record.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(record.with_suffix(".lock")):
        if fetched_meanwhile := _recall(record):
            return fetched_meanwhile
        name = remote["file"]
        if name is None and repository != DEFAULT_REPOSITORY:
            name = hub.choose_gguf(repository, hub.list_files(repository), quant)
        paths = hub.download_gguf(repository, name) if name else [_convert(repository, quant, record.parent)]
        record.write_text(json.dumps([str(path.absolute()) for path in paths]))
    return paths[0]


def _convert(repository: str, quant: str | None, folder: Path) -> Path:
    from rowloom.codegen.convert import convert

    kind = tensor_type(quant or DEFAULT_TYPE)
    path = folder / f"{repository.replace('/', '--')}-{kind.name}.gguf"
    if not path.exists():
        convert(repository, path, kind.name)
    return path
