"""A small cached library of the weight quantisers that one run needs. librowloom.so has none of them."""

import ctypes
from collections.abc import Callable, Iterable

from rowloom.codegen.library.machine import find_targets, host_platform
from rowloom.codegen.library.unit_library import load_units
from rowloom.codegen.library.units import Unit

# The names of a float type and of the type that it becomes, and whether an importance matrix guides it.
Job = tuple[str, str, bool]


def load_quantizers(jobs: Iterable[Job], target: str) -> dict[Job, Callable[..., None]]:
    """The C functions of `rowloom.schedules.quantizers.kernel`."""
    name, platform = find_targets(target)[0].name, host_platform()
    units = {job: Unit(name, platform, "quantizers.kernel:quantizer", job) for job in sorted(set(jobs))}
    library = load_units(list(units.values()))
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_int32] * 2)
    return {job: prototype((unit.symbol("quantize"), library)) for job, unit in units.items()}
