"""A small cached library of the weight quantisers that one run needs. librowloom.so has none of them."""

import ctypes
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rowloom.codegen.library.machine import find_targets, host_platform
from rowloom.codegen.library.units import Unit, compile_units, digest
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.progress import bar

# The names of a float type and of the type that it becomes, and whether an importance matrix guides it.
Job = tuple[str, str, bool]


def load_quantizers(jobs: Iterable[Job], target: str) -> dict[Job, Callable[..., None]]:
    """The C functions of `rowloom.schedules.quantizers.kernel`."""
    name, platform = find_targets(target)[0].name, host_platform()
    units = {job: Unit(name, platform, "quantizers.kernel:quantizer", job) for job in sorted(set(jobs))}
    path = (
        cache_dir() / "quantizers" / (digest(*(unit.stem.name for unit in units.values())) + platform.suffix)
    )
    if not path.exists():
        _build(list(units.values()), path)
    library = ctypes.CDLL(str(path))
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_int32] * 2)
    return {job: prototype((unit.symbol("quantize"), library)) for job, unit in units.items()}


def _build(units: Sequence[Unit], path: Path) -> None:
    from rowloom.codegen.library.linking import link  # Jinja2 would slow a cached run

    compile_units(units)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, bar("Linking"):
        objects = [unit.stem.with_suffix(".o") for unit in units]
        link(units[0].platform, objects, "quantizers", Path(scratch), ["quantize_*"]).replace(path)
