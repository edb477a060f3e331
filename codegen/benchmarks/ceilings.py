"""This machine's limits: multiply-adds a second for each kind of operand, and bytes read a second."""

import ctypes
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rowloom.codegen.library.linking import link
from rowloom.codegen.library.machine import host_platform
from rowloom.codegen.library.units import Unit, compile_units
from rowloom.runtime.memory import CACHE_LINE, reserve
from rowloom.schedules.recipes import Recipe
from rowloom.schedules.targets import Target

RUNS, REPEATS, TRIES = 4, 20_000, 5
READ_BYTES, FETCH_BYTES = 1 << 29, 8192


@dataclass(frozen=True)
class Ceilings:
    multiply_adds: dict[str, float]  # by `Recipe.element`
    read_bytes: float


def measure_ceilings(target: Target, threads: int) -> Ceilings:
    """The best of a few tries, since noise only ever slows a machine."""
    tokens, vectors = (6, 2) if target.registers == 32 else (4, 2)
    narrowest = 15 if target.narrow_codes_are_faster else target.largest_unsigned_code
    recipes = [Recipe("int8", largest=narrowest), Recipe("f32"), *[Recipe("bf16")] * target.has_bf16_dot]
    here = target.name, host_platform()
    peaks = {r: Unit(*here, "ceilings:multiply_kernel", (r, tokens, vectors, RUNS)) for r in recipes}
    reads = [Unit(*here, "ceilings:read_kernel", way) for way in ((1, True), (2, False), (4, True))]
    units = [*peaks.values(), *reads]
    compile_units(units)
    with tempfile.TemporaryDirectory() as folder:
        objects = [unit.stem.with_suffix(".o") for unit in units]
        library = ctypes.CDLL(
            str(link(host_platform(), objects, "ceilings", Path(folder), ["peak_*", "read_*"]))
        )
    data = reserve(READ_BYTES, "measuring bandwidth", "free some memory")
    data[:] = 1
    zeros, totals = np.zeros(1 << 14, np.uint8), np.zeros((threads, 1 << 12), np.uint8)

    def address(array: np.ndarray) -> ctypes.c_void_p:
        return ctypes.c_void_p(array.ctypes.data + -array.ctypes.data % 64)

    def multiplying(recipe: Recipe) -> float:
        kernel = library[peaks[recipe].symbol("peak")]
        seconds = _fastest(
            threads, lambda i: kernel(address(zeros), address(zeros), address(totals[i]), REPEATS)
        )
        return threads * REPEATS * RUNS * 8 * recipe.depth * tokens * vectors * target.lanes / seconds

    def reading(unit: Unit) -> float:
        kernel, streams, share = library[unit.symbol("read")], unit.arguments[0], READ_BYTES // threads
        lines = share // streams // CACHE_LINE - 3  # so that streams do not share cache sets
        starts = [data[i * share :] for i in range(threads)]
        ahead = [address(start[FETCH_BYTES // streams :]) for start in starts]
        seconds = _fastest(threads, lambda i: kernel(address(starts[i]), address(totals[i]), lines, ahead[i]))
        return float(threads * streams * lines * CACHE_LINE / seconds)

    return Ceilings({recipe.element: multiplying(recipe) for recipe in recipes}, max(map(reading, reads)))


def _fastest(threads: int, work: Callable[[int], object]) -> float:
    together = threading.Barrier(threads)

    def timed(ith: int) -> tuple[float, float]:
        together.wait()
        start = time.perf_counter()
        work(ith)
        return start, time.perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        spans = [np.array(list(pool.map(timed, range(threads)))) for _ in range(TRIES)]
    return float(min(span.max() - span.min() for span in spans))
