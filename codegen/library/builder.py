"""Building a kernel library, once for each distinct content."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from rowloom.codegen.home import cache_dir
from rowloom.codegen.library.contents import Contents, Schedule, find_formats
from rowloom.codegen.library.machine import Platform, find_platform, find_targets
from rowloom.codegen.library.units import compile_units, digest, source_digest
from rowloom.codegen.progress import bar
from rowloom.runtime.abi import ABI_VERSION
from rowloom.schedules.targets import Target

LISTINGS = (".tir", ".ll", ".s")


def build(
    target: str | Sequence[str] = "native",
    formats: str | Iterable[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    platform: str | None = None,
    emit: bool = False,
    schedules: Mapping[str, Schedule] | None = None,
) -> Path:
    """Build librowloom.so, rowloom.h and manifest.json, and return their folder: `out`, or one in the cache.

    `target` names one or more targets of one architecture, and `formats` is all by default. With `emit`, the
    folder also gets each kernel's TIR, LLVM IR and assembly. `schedules` overrides tiles, by target.
    """
    targets, names = find_targets(target), find_formats(formats)
    system = find_platform(platform, targets)
    chosen = {item: (schedules or {}).get(item.name, Schedule()) for item in targets}
    sources = [source_digest(package) for package in ("schedules", "templates", "codegen.library")]
    folder = cache_dir() / "builds" / digest(sources, chosen, system, names, emit)
    if not folder.exists():
        _build_into(folder, chosen, system, names, emit)
    return folder if out is None else _copy(folder, Path(out))


def _build_into(
    folder: Path, schedules: Mapping[Target, Schedule], platform: Platform, formats: list[str], emit: bool
) -> None:
    from rowloom.codegen.library.linking import link, render_glue  # Jinja2 would slow a cached build

    contents = [Contents(target, platform, formats, schedule) for target, schedule in schedules.items()]
    units = list(dict.fromkeys(unit for part in contents for unit in part.units))
    compile_units(units, emit)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, bar("Linking"):
        work, draft = Path(scratch), Path(scratch, "build")
        draft.mkdir()
        inputs = [*render_glue(contents, work), *(unit.stem.with_suffix(".o") for unit in units)]
        for made in (link(platform, inputs, "rowloom", work, ["rowloom_*"]), work / "rowloom.h"):
            shutil.copy(made, draft)
        (draft / "manifest.json").write_text(
            json.dumps(_manifest(contents, platform, formats), indent=1) + "\n"
        )
        for unit in units if emit else ():
            (draft / "kernels").mkdir(exist_ok=True)
            name = unit.symbol(next(iter(unit.signatures)))
            for suffix in LISTINGS:
                shutil.copy(unit.stem.with_suffix(suffix), draft / "kernels" / (name + suffix))
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another process has just built the same
                raise


def _manifest(contents: Sequence[Contents], platform: Platform, formats: list[str]) -> dict[str, object]:
    return {
        "abi_version": ABI_VERSION,
        "library": f"librowloom{platform.suffix}",
        "platform": platform.name,
        "formats": formats,
        "targets": {
            part.target.name: {
                "features": part.target.features,
                "operators": asdict(part.tiles),
                "matmul": {name: asdict(tiles) for name, tiles in part.matmul_tiles.items()},
            }
            for part in contents
        },
    }


def _copy(folder: Path, out: Path) -> Path:
    """Files are replaced rather than overwritten, as a running program may have the old library mapped."""
    for source in sorted(path for path in folder.rglob("*") if path.is_file()):
        destination = out / source.relative_to(folder)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
            Path(shutil.copy(source, scratch)).replace(destination)
    return out
