"""Telling versions of rowloom apart by their source, which no one has to remember to number."""

from functools import cache
from pathlib import Path

import xxhash

PACKAGE = Path(__file__).parents[2]
# What a library is made from, and what calls its private functions.
LIBRARY_SOURCES = ("schedules", "templates", "codegen.library", "runtime.native", "runtime.gguf.tensor_types")


def source_digest(*names: str) -> str:
    """Of modules and whole packages as they are on disk now. Names are dotted, and start below `rowloom`."""
    state = xxhash.xxh3_128()
    for name in names:
        folder = PACKAGE.joinpath(*name.split("."))
        for path in sorted(folder.rglob("*")) if folder.is_dir() else [folder.with_suffix(".py")]:
            if path.suffix in (".py", ".j2") and not path.name.startswith("."):
                state.update(f"{path.relative_to(PACKAGE)}\0".encode() + path.read_bytes() + b"\0")
    return state.hexdigest()


@cache
def generator_version() -> str:
    """The runtime loads only libraries whose manifest has the same."""
    return source_digest(*LIBRARY_SOURCES)
