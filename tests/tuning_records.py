"""Tuning records as they lie in files."""

from dataclasses import asdict

from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.machine import find_targets, host_platform
from rowloom.codegen.library.records.migrations import FORMAT_VERSION
from rowloom.runtime.native.cores import default_threads
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.tiles.settings import default_matmul_tiles

NATIVE = find_targets("native")[0]


def record(format="Q8_0_R8", shape_class="short", target=NATIVE, settings=(), **fields):
    tiles = default_matmul_tiles(target, FORMATS[format], this_cpu().hardware)
    return {
        "format_version": FORMAT_VERSION,
        "cpu": asdict(this_cpu()),
        "platform": host_platform().name,
        "target": target.name,
        "threads": default_threads(),
        "task": {"kind": "matmul", "format": format, "shape_class": shape_class},
        "settings": asdict(tiles) | dict(settings),
    } | fields
