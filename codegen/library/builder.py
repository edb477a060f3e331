"""Building a kernel library, once for each distinct content."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rowloom.codegen.library.adapters import TRIAL_FORMAT, Adapter, find_adapters
from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.export import MANIFEST, export_build
from rowloom.codegen.library.layouts import FormatChoice, find_formats, with_layouts
from rowloom.codegen.library.machine import Platform, find_platform, find_targets
from rowloom.codegen.library.records.store import Tuning, records_for, settings_from
from rowloom.codegen.library.toolchain import (
    record_toolchain,
    require_compiler,
    require_unchanged_source,
    toolchain_versions,
)
from rowloom.codegen.library.units import compile_units
from rowloom.codegen.library.user_formats import user_formats
from rowloom.codegen.system import cache
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.progress import bar
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import STORED_TYPES
from rowloom.runtime.native.abi import ABI_VERSION
from rowloom.runtime.native.loader import checksum, host_platform_name
from rowloom.runtime.native.version import generator_version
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
    formats: FormatChoice = None,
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
    assembly with `emit`. A `Format` of your own may stand among the names in `formats`.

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
    if extras.adapters:
        names = find_formats([*names, TRIAL_FORMAT])
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)  # a bad path is refused before the wait
    own = user_formats(names)
    for format in own:  # a library that was loaded since may have brought another of its name
        format.install()
    chosen = {item: settings_from(cpu, records, item, with_layouts(item, names), threads) for item in targets}
    key = cache.digest(generator_version(), toolchain_versions(), own, chosen, system, names, extras)
    folder = cache_dir() / "builds" / key
    with cache.in_use():
        if cold := not cache.use(folder):
            cache.ensure(folder, lambda draft: _build_into(draft, chosen, system, names, extras))
        if out is not None:
            export_build(folder, Path(out))
    record_toolchain()
    if cold:
        cache.prune()
    return folder if out is None else Path(out)


def _build_into(
    folder: Path,
    settings: Mapping[Target, TileSettings],
    platform: Platform,
    formats: list[str],
    extras: Extras,
) -> None:
    require_compiler()
    contents = [Contents(target, platform, formats, tiles) for target, tiles in settings.items()]
    units = list(dict.fromkeys(unit for part in contents for unit in part.units))
    compile_units(units, extras.listings)
    with cache.scratch() as work, bar("Linking"):
        for made in _link_all(contents, [unit.object_file for unit in units], extras, work):
            shutil.move(made, folder)
    for unit in units if extras.listings else ():
        (folder / "kernels").mkdir(exist_ok=True)
        name = unit.symbol(next(iter(unit.signatures)))
        for suffix in LISTINGS:
            shutil.copy(unit.stem.with_suffix(suffix), folder / "kernels" / (name + suffix))
    manifest = _manifest(contents, platform, formats) | {
        "checksum": checksum(folder / f"librowloom{platform.suffix}"),
        "files": cache.files_of(folder),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    require_unchanged_source()
    if own := [format.type.name for format in user_formats(formats)]:
        _check_user_formats(folder, list(settings), platform, own)


def _check_user_formats(folder: Path, targets: list[Target], platform: Platform, names: list[str]) -> None:
    """On each of the targets that runs here. If none does, this machine's own stands in for them."""
    from rowloom.codegen.library.checking import check_library

    here = [item.name for item in targets if this_cpu().runs(item) and platform.name == host_platform_name()]
    if here:  # a library runs the best of its targets
        with bar("Checking the kernels against their definitions"):
            faults = [finding for finding in check_library(folder, names) if finding.fault]
        for finding in faults:
            raise RowloomError(f"format {finding.format}: on {here[0]}, {finding.fault}; nothing was built")
    for other in here[1:] if here else ["native"]:
        build(other, names)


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
        sources = render(adapter.templates, work, types=STORED_TYPES)
        own = compile_c(platform, [path for path in sources if path.suffix == ".c"])
        # The host keeps pointers into an adapter, so it must never be unloaded.
        made.append(
            link(platform, [*objects, *own], adapter.library, work, adapter.exports, ["-z", "nodelete"])
        )
    return [*made, work / "rowloom.h", *render(["packaging"], work, libraries=libraries)]


def _manifest(contents: Sequence[Contents], platform: Platform, formats: list[str]) -> dict[str, object]:
    return {
        "abi_version": ABI_VERSION,
        "generator": generator_version(),
        "library": f"librowloom{platform.suffix}",
        "platform": platform.name,
        "formats": formats,
        "user_types": [asdict(format.type) for format in user_formats(formats)],
        "executor": contents[0].executor(),
        "targets": {
            part.target.name: {
                "features": part.target.features,
                "tuned": [
                    *map(" ".join, part.settings.matmul),
                    *["attention"] * bool(part.settings.attention),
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
