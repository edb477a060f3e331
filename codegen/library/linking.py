"""Rendering the C glue, and compiling and linking it with the compiler that the ziglang package ships."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import jinja2

from rowloom.codegen.home import cache_dir
from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.machine import Platform
from rowloom.runtime.abi import ABI_VERSION
from rowloom.schedules.formats import UNIT
from rowloom.schedules.tiles import MOST_TILE_TOKENS, MatmulTiles, Tiles

C_FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-fPIC", "-Wall", "-Werror", "-Wno-missing-braces", "-fno-strict-aliasing"),
    *("-fvisibility=hidden", '-DROWLOOM_API=__attribute__((visibility("default")))'),
)
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("rowloom.templates", ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def zig(arguments: Sequence[str | Path], folder: Path) -> None:
    caches = {f"ZIG_{kind}_CACHE_DIR": str(cache_dir() / "zig") for kind in ("GLOBAL", "LOCAL")}
    command = [sys.executable, "-P", "-m", "ziglang", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env={**caches, **os.environ}, capture_output=True, text=True)
    if done.returncode:
        raise ChildProcessError(f"the C compiler failed: {done.stderr.strip()}")


def render_glue(contents: Sequence[Contents], folder: Path) -> list[str]:
    """Write every top-level C template to `folder`, and return the names of the sources among them."""
    units = dict.fromkeys(unit for part in contents for unit in part.units)
    context: dict[str, Any] = {
        "abi_version": ABI_VERSION,
        "unit": UNIT,
        "most_tile_tokens": MOST_TILE_TOKENS,
        "tile_names": [field.name for field in fields(Tiles)],
        "matmul_tile_names": [field.name for field in fields(MatmulTiles)],
        "operators": contents[0].operators(),
        "prototypes": {unit.symbol(name): text for unit in units for name, text in unit.signatures.items()},
        "sets": [part.table() for part in contents],
    }
    templates = TEMPLATES.list_templates(
        filter_func=lambda name: "/" not in name and name.endswith((".c.j2", ".h.j2"))
    )
    for template in templates:
        (folder / template.removesuffix(".j2")).write_text(TEMPLATES.get_template(template).render(context))
    return [template.removesuffix(".j2") for template in templates if template.endswith(".c.j2")]


def link(
    platform: Platform, inputs: Sequence[str | Path], name: str, folder: Path, exports: Sequence[str]
) -> Path:
    """Make the shared library lib`name` in `folder`. On Linux it exports only what the patterns match."""
    library = f"lib{name}{platform.suffix}"
    (folder / "exports.map").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
    if platform.suffix == ".dylib":
        flags = [f"-Wl,-install_name,@rpath/{library}"]
    else:
        flags = [
            f"-Wl,-soname,{library}",
            "-Wl,--version-script=exports.map",
            "-Wl,-Bsymbolic",
            "-Wl,-z,defs",
        ]
    zig(["cc", "-target", platform.zig_triple, "-shared", *C_FLAGS, *flags, *inputs, "-o", library], folder)
    return folder / library
