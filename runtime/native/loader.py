"""Opening a built folder: its manifest, and exactly the library that the manifest describes."""

import ctypes
import json
import os
import threading
from collections import Counter
from pathlib import Path
from typing import Any

import xxhash

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.version import generator_version

REBUILD = "build one for this machine with `codegen build --target native`"

# Libraries are never unloaded. Each is kept with its checksum, by its file's device and inode.
_loaded: dict[tuple[int, int], tuple[str, ctypes.CDLL]] = {}
_loads_by_path: Counter[Path] = Counter()
_lock = threading.Lock()


def checksum(path: Path) -> str:
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def open_build(folder: Path) -> tuple[ctypes.CDLL, dict[str, Any]]:
    """The library and the manifest. No code runs unless both are whole and from this version."""
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        path, platform = folder / manifest["library"], manifest["platform"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RowloomError(
            f"{folder} holds no readable manifest.json; make it with `codegen build`"
        ) from error
    if manifest.get("generator") != generator_version():
        raise RowloomError(f"{path} is from another version of rowloom; {REBUILD}")
    if not path.is_file():
        raise RowloomError(f"{path} is missing; {REBUILD}")
    if platform != host_platform_name():
        raise RowloomError(f"{path} is for {platform} and does not load here; {REBUILD}")
    return open_library(path, manifest.get("checksum", "")), manifest


def host_platform_name() -> str:
    system = os.uname()
    return f"{system.sysname.lower().replace('darwin', 'macos')}-{system.machine.replace('aarch64', 'arm64')}"


def open_library(path: Path, expected_checksum: str) -> ctypes.CDLL:
    """The library that is at `path` now, even if this process has loaded an earlier one from there."""
    with _lock:
        file = _identity(path)
        if checksum(path) != expected_checksum:
            raise RowloomError(
                f"{path} is damaged, or is not the library that its manifest.json describes; "
                "copy the whole folder again, or build it again"
            )
        if file not in _loaded:
            library = _dlopen(path)
            if _identity(path) != file:
                raise RowloomError(f"{path} was replaced while it was loading; try again")
            _loaded[file] = expected_checksum, library
        loaded_checksum, library = _loaded[file]
    if loaded_checksum != expected_checksum:
        raise RowloomError(
            f"{path} was overwritten while this process had it loaded; restart the program. "
            "`codegen build --out` replaces a library safely"
        )
    return library


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _dlopen(path: Path) -> ctypes.CDLL:
    # dlopen answers a name that it has seen with the library of that time, so each load spells it anew.
    _loads_by_path[path] += 1
    spelling = f"{path.parent}/{'./' * _loads_by_path[path]}{path.name}"
    try:
        return ctypes.CDLL(spelling)
    except OSError as error:
        reason = str(error).removeprefix(f"{spelling}: ")
        if os.statvfs(path).f_flag & getattr(os, "ST_NOEXEC", 0):
            reason += "; its file system is mounted noexec, so choose another with ROWLOOM_HOME or --out"
        raise RowloomError(f"cannot load {path}: {reason}") from error
