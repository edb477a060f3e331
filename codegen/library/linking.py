"""Compiling C and linking, with the compiler that the ziglang package ships."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

from rowloom.codegen.library.machine import Platform
from rowloom.codegen.library.symbols import keep_private
from rowloom.codegen.library.toolchain import require_compiler, toolchain_versions
from rowloom.codegen.system import cache
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime.native.cores import default_threads

C_FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-fPIC", "-Wall", "-Werror", "-Wno-missing-braces", "-fno-strict-aliasing"),
    *("-fvisibility=hidden", '-DROWLOOM_API=__attribute__((visibility("default")))'),
)


def zig(arguments: Sequence[str | Path], folder: Path) -> None:
    """Run the compiler in a folder. Of what it caches, only the stubs of libc are worth keeping."""
    require_compiler()
    program, stubs = str(resources.files("ziglang") / "zig"), cache_dir() / "zig"
    with cache.scratch() as scratch:

        def run(global_cache: Path, local_cache: Path) -> subprocess.CompletedProcess[bytes]:
            caches = {"ZIG_GLOBAL_CACHE_DIR": str(global_cache), "ZIG_LOCAL_CACHE_DIR": str(local_cache)}
            command = [program, *arguments]
            return subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True)

        if run(stubs, scratch / "first").returncode == 0:
            return
        # zig does not check its stubs. If all goes well without them, they were damaged.
        done = run(scratch / "stubs", scratch / "second")
        if done.returncode:
            raise ChildProcessError(f"the C compiler failed: {done.stderr.decode(errors='replace').strip()}")
        with contextlib.suppress(FileNotFoundError):
            stubs.rename(scratch / "damaged")


def compile_c(platform: Platform, sources: Sequence[Path], includes: Sequence[str] = ()) -> list[Path]:
    """The objects, in the cache, of sources whose own headers lie beside them."""
    options = ["-target", platform.zig_triple, *C_FLAGS]
    search_path = [f"-isystem{folder}" for folder in includes]

    def compile_one(source: Path) -> Path:
        def make(folder: Path) -> None:
            zig(["cc", *options, *search_path, "-c", source.name, "-o", folder / "glue.o"], source.parent)

        key = cache.digest(_with_headers(source), options, toolchain_versions())
        return cache.ensure(cache_dir() / "glue" / f"{source.stem}-{key}", make) / "glue.o"

    with ThreadPoolExecutor(default_threads()) as pool:
        return list(pool.map(compile_one, sources))


def _with_headers(source: Path) -> dict[str, bytes]:
    """The text of a source, and of each file beside it whose name it quotes, at any depth."""
    texts, waiting, neighbours = {}, [source], sorted(source.parent.iterdir())
    while waiting:
        path = waiting.pop()
        if path.name not in texts and path.is_file():
            texts[path.name] = text = path.read_bytes()
            waiting += [other for other in neighbours if f'"{other.name}"'.encode() in text]
    return texts


def link(
    platform: Platform,
    objects: Sequence[Path],
    name: str,
    folder: Path,
    exports: Sequence[str],
    flags: Sequence[str] = (),
) -> Path:
    """Make the shared library lib`name` in `folder`. It exports only what the patterns match."""
    library = f"lib{name}{platform.suffix}"
    if platform.suffix == ".dylib":  # this linker takes no list of exports
        objects = keep_private(objects, exports, folder / name)
        flags = [*flags, "-install_name", f"@rpath/{library}", "-fstrip"]
    else:
        (folder / "exports.map").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
        flags = [*flags, "--version-script", "exports.map", "-Bsymbolic", "-z", "defs", "-fno-strip"]
    # Building zig's own run-time libraries would take 15 s, and nothing here needs them.
    options = [
        "-dynamic",
        "-target",
        platform.zig_triple,
        "-OReleaseFast",
        "-fno-compiler-rt",
        "-fno-ubsan-rt",
    ]
    zig(["build-lib", *options, "--name", name, *flags, *objects, "-lc"], folder)
    return folder / library


def archive(
    platform: Platform, objects: Sequence[Path], name: str, folder: Path, exports: Sequence[str]
) -> Path:
    """Make the static library lib`name` in `folder`. Only its exports can clash with a user's names."""
    kind = "darwin" if platform.suffix == ".dylib" else "gnu"
    members = keep_private(objects, exports, folder / name)
    zig(["ar", f"--format={kind}", "rcsD", f"lib{name}.a", *members], folder)
    return folder / f"lib{name}.a"
