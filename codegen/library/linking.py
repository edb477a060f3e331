"""Compiling C and linking, with the compiler that the ziglang package ships."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

from rowloom.codegen.library.machine import Platform
from rowloom.codegen.library.symbols import keep_private
from rowloom.codegen.library.units import digest
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime.native.cores import default_threads

ZIG = Path(str(resources.files("ziglang") / "zig"))
C_FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-fPIC", "-Wall", "-Werror", "-Wno-missing-braces", "-fno-strict-aliasing"),
    *("-fvisibility=hidden", '-DROWLOOM_API=__attribute__((visibility("default")))'),
)


def zig(arguments: Sequence[str | Path], folder: Path) -> None:
    # Only the stubs of libc are worth keeping, and they go to the global cache.
    with tempfile.TemporaryDirectory() as local:
        caches = {"ZIG_GLOBAL_CACHE_DIR": str(cache_dir() / "zig"), "ZIG_LOCAL_CACHE_DIR": local}
        done = subprocess.run([ZIG, *arguments], cwd=folder, env=os.environ | caches, capture_output=True)
    if done.returncode:
        raise ChildProcessError(f"the C compiler failed: {done.stderr.decode(errors='replace').strip()}")


def compile_c(platform: Platform, sources: Sequence[Path], includes: Sequence[str] = ()) -> list[Path]:
    """The objects, in the cache, of sources whose own headers lie beside them."""
    objects = cache_dir() / "glue"
    objects.mkdir(parents=True, exist_ok=True)

    def compile_one(source: Path) -> Path:
        texts = [(path.name, path.read_bytes()) for path in (source, *sorted(source.parent.glob("*.h")))]
        result = objects / f"{source.stem}-{digest(texts, platform, C_FLAGS, ZIG.stat().st_size)}.o"
        if not result.exists():
            with tempfile.TemporaryDirectory(dir=objects) as scratch:
                draft = Path(scratch, "draft.o")
                options = [
                    "-target",
                    platform.zig_triple,
                    *C_FLAGS,
                    *(f"-isystem{folder}" for folder in includes),
                ]
                zig(["cc", *options, "-c", source.name, "-o", draft], source.parent)
                draft.replace(result)
        return result

    with ThreadPoolExecutor(default_threads()) as pool:
        return list(pool.map(compile_one, sources))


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
