"""Building a kernel library, once for each distinct content."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rowloom.codegen.library.adapters import Adapter, find_adapters
from rowloom.codegen.library.contents import Contents, find_formats
from rowloom.codegen.library.machine import Platform, find_platform, find_targets
from rowloom.codegen.library.records.store import Tuning, records_for, schedule_from
from rowloom.codegen.library.units import compile_units, compilers, digest, source_digest
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.progress import bar
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME
from rowloom.runtime.native.abi import ABI_VERSION
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.settings import TileSettings

LISTINGS = (".tir", ".ll", ".s")
EXPORTS = ("rowloom_*",)


@dataclass(frozen=True)
class Extras:
    """What a build holds beside the shared library."""

    adapters: Sequence[Adapter]
    static: bool
    listings: bool


def build(
    target: str | Sequence[str] = "native",
    formats: str | Iterable[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    platform: str | None = None,
    adapters: str | Iterable[str] = (),
    static: bool = False,
    emit: bool = False,
    tuning: Tuning = True,
    threads: int | None = None,
) -> Path:
    """Build librowloom.so, rowloom.h and manifest.json, and return their folder: `out`, or one in the cache.

    `target` names one or more targets of one architecture, and `formats` is all by default. The folder also
    gets a library for each host in `adapters`, librowloom.a with `static`, and each kernel's TIR, LLVM IR and
    assembly with `emit`.

    `tuning` is True for this machine's records, a file of another's, or False for the same bytes on any
    machine. Of records for several thread counts, those nearest to `threads` are used.
    """
    cpu, records = records_for(tuning)
    targets, names = find_targets(target, cpu), find_formats(formats)
    if not isinstance(tuning, bool):  # for the machine that made the file
        if not any(record.target == item.name for record in records for item in targets):
            raise RowloomError(
                f"{tuning} has no record for {targets[0].name}; give --target {records[0].target}"
            )
        platform, threads = (
            platform or records[0].platform,
            threads or max(record.threads for record in records),
        )
    system = find_platform(platform, targets)
    extras = Extras(find_adapters(adapters, system), static, emit)
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)  # a bad path is refused before the wait
    chosen = {item: schedule_from(cpu, records, item, names, threads) for item in targets}
    sources = [source_digest(package) for package in ("schedules", "templates", "codegen.library")]
    folder = (
        cache_dir()
        / "builds"
        / digest(sources, compilers(), ABI_VERSION, TYPES_BY_NAME, chosen, system, names, extras)
    )
    if not folder.exists():
        from filelock import FileLock  # it would slow a cached build

        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # else another process has just built it
                _build_into(folder, chosen, system, names, extras)
    return folder if out is None else _copy(folder, Path(out))


def _build_into(
    folder: Path,
    schedules: Mapping[Target, TileSettings],
    platform: Platform,
    formats: list[str],
    extras: Extras,
) -> None:
    contents = [Contents(target, platform, formats, schedule) for target, schedule in schedules.items()]
    units = list(dict.fromkeys(unit for part in contents for unit in part.units))
    compile_units(units, extras.listings)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, bar("Linking"):
        work, draft = Path(scratch), Path(scratch, "build")
        draft.mkdir()
        for made in _link_all(contents, [unit.stem.with_suffix(".o") for unit in units], extras, work):
            shutil.move(made, draft)
        (draft / "manifest.json").write_text(
            json.dumps(_manifest(contents, platform, formats), indent=1) + "\n"
        )
        for unit in units if extras.listings else ():
            (draft / "kernels").mkdir(exist_ok=True)
            name = unit.symbol(next(iter(unit.signatures)))
            for suffix in LISTINGS:
                shutil.copy(unit.stem.with_suffix(suffix), draft / "kernels" / (name + suffix))
        draft.rename(folder)


def _link_all(contents: Sequence[Contents], kernels: list[Path], extras: Extras, work: Path) -> list[Path]:
    """Make the libraries and the files that describe them, in `work`."""
    # Jinja2 would slow a cached build.
    from rowloom.codegen.library.glue import render, render_glue
    from rowloom.codegen.library.linking import archive, compile_c, link

    platform = contents[0].platform
    objects = [*compile_c(platform, render_glue(contents, work)), *kernels]
    made = [link(platform, objects, "rowloom", work, EXPORTS)]
    libraries = [("rowloom", "SHARED", made[-1].name)]
    if extras.static:
        made.append(archive(platform, objects, "rowloom", work, EXPORTS))
        libraries.append(("static", "STATIC", made[-1].name))
    for adapter in extras.adapters:
        own = compile_c(platform, [path for path in render(adapter.templates, work) if path.suffix == ".c"])
        # The host keeps pointers into an adapter, so it must never be unloaded.
        made.append(
            link(platform, [*objects, *own], adapter.library, work, adapter.exports, ["-z", "nodelete"])
        )
    return [*made, work / "rowloom.h", *render(["packaging"], work, libraries=libraries)]


def _manifest(contents: Sequence[Contents], platform: Platform, formats: list[str]) -> dict[str, object]:
    return {
        "abi_version": ABI_VERSION,
        "library": f"librowloom{platform.suffix}",
        "platform": platform.name,
        "formats": formats,
        "targets": {
            part.target.name: {
                "features": part.target.features,
                "tuned": [
                    *map(" ".join, part.schedule.matmul),
                    *["attention"] * bool(part.schedule.attention),
                ],
                "attention": asdict(part.tiles),
                "matmul": {
                    name: {shape: asdict(tiles) for shape, tiles in classes.items()}
                    for name, classes in part.matmul_tiles.items()
                },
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
