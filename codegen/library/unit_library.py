"""A few units as a small cached library for this process, with none of librowloom's C around them."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from rowloom.codegen.library.linking import link
from rowloom.codegen.library.machine import host_platform
from rowloom.codegen.library.toolchain import record_toolchain, require_unchanged_source, toolchain_versions
from rowloom.codegen.library.units import Unit, compile_units
from rowloom.codegen.system import cache
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.progress import bar
from rowloom.runtime.native.loader import checksum, open_library
from rowloom.runtime.native.version import generator_version


def load_units(units: Sequence[Unit]) -> ctypes.CDLL:
    """Each kernel is a function named by `Unit.symbol`."""
    platform = host_platform()

    def make(folder: Path) -> None:
        compile_units(units)
        exports = [unit.symbol(kernel) for unit in units for kernel in unit.signatures]
        with bar("Linking"):
            link(platform, [unit.object_file for unit in dict.fromkeys(units)], "units", folder, exports)
        require_unchanged_source()

    # The units' own keys are narrower, but take too long to work out at every start.
    entry = cache_dir() / "libraries" / cache.digest(generator_version(), toolchain_versions(), units)
    if not cache.use(entry):
        cache.ensure(entry, make)
        cache.prune()
    record_toolchain()
    path = entry / f"libunits{platform.suffix}"
    return open_library(path, checksum(path))
