"""The packages that turn schedules into machine code. An install of the runtime alone has none of them."""

import contextlib
import json
from functools import cache
from importlib import metadata, util

from rowloom.codegen.system.atomic import write_whole
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.version import LIBRARY_SOURCES, generator_version, source_digest

COMPILER_MODULES = ("tvm", "tvm_ffi", "ziglang")
DISTRIBUTIONS = ("apache-tvm", "apache-tvm-ffi", "ziglang", "gguf")  # gguf has the formats' grids


@cache
def has_compiler() -> bool:
    return all(map(util.find_spec, COMPILER_MODULES))


def require_compiler() -> None:
    if not has_compiler():
        raise RowloomError(
            "this needs the kernel compiler, which is not installed; add it with `pip install .`, "
            "or give `run` and `chat` a built folder with --kernels DIR"
        )


def toolchain_versions() -> list[str]:
    """Part of every key in the cache. Without a compiler, they are those that last filled the cache."""
    if has_compiler():
        return _installed_versions()
    try:
        return list(json.loads((cache_dir() / "toolchain.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return []


def record_toolchain() -> None:
    """So that an install without a compiler finds what this one has put in the cache."""
    path, versions = cache_dir() / "toolchain.json", json.dumps(toolchain_versions()).encode()
    with contextlib.suppress(OSError, RowloomError):  # a read-only cache
        if has_compiler() and not (path.exists() and path.read_bytes() == versions):
            write_whole(path, versions)


def require_unchanged_source() -> None:
    """Or what the new source made would be cached under the old source's key."""
    if generator_version() != source_digest(*LIBRARY_SOURCES):
        raise RowloomError("rowloom's source has changed since this program started; run it again")


@cache
def _installed_versions() -> list[str]:
    return [metadata.version(name) for name in DISTRIBUTIONS]
