"""This machine's limits: multiply-adds a second for each kind of operand, and bytes read a second."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np

from rowloom.codegen.library.machine import host_platform
from rowloom.codegen.library.unit_library import load_units
from rowloom.codegen.library.units import Unit
from rowloom.runtime.memory import CACHE_LINE, reserve
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout

RUNS, STEPS, REPEATS, TRIES = 4, 8, 400_000, 20
READ_BYTES, FETCH_BYTES = 1 << 29, 4096
WAYS_TO_READ = ((1, True), (2, False), (4, True))  # streams for each thread, and whether it prefetches


class Ceilings:
    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._tile = (6, 4) if target.registers == 32 else (4, 2)
        narrowest = 15 if target.narrow_codes_are_faster else target.largest_unsigned_code
        layouts = [
            OperandLayout("int8", largest=narrowest),
            OperandLayout("f32"),
            *[OperandLayout("bf16")] * target.has_bf16_dot,
        ]
        here = target.name, host_platform()
        self._peaks = {
            layout: Unit(*here, "ceilings:multiply_kernel", (layout, *self._tile, RUNS)) for layout in layouts
        }
        self._reads = [Unit(*here, "ceilings:read_kernel", way) for way in WAYS_TO_READ]
        self._library = load_units([*self._peaks.values(), *self._reads])
        self._data = reserve(READ_BYTES, "measuring bandwidth", "free some memory")
        self._data[:] = 1
        self._totals = [np.zeros(1 << 12, np.uint8) for _ in range(threads)]

    @cached_property
    def multiply_adds(self) -> dict[str, float]:
        """By `OperandLayout.element`. The best of many tries, since noise only ever slows a core."""
        return {
            operands.element: max(self._multiply(operands) for _ in range(TRIES)) for operands in self._peaks
        }

    def read_bytes(self) -> float:
        """The best way's rate just now. It can halve from one minute to the next on a shared machine."""
        return max(map(self._read, self._reads))

    def _multiply(self, operands: OperandLayout) -> float:
        kernel, zeros = self._library[self._peaks[operands].symbol("peak")], np.zeros(1 << 14, np.uint8)
        seconds = self._time(
            lambda i: kernel(_address(zeros), _address(zeros), _address(self._totals[i]), REPEATS)
        )
        per_step = operands.depth * self._tile[0] * self._tile[1] * self._target.lanes
        return self._threads * REPEATS * RUNS * STEPS * per_step / seconds

    def _read(self, unit: Unit) -> float:
        kernel, streams, share = (
            self._library[unit.symbol("read")],
            unit.arguments[0],
            READ_BYTES // self._threads,
        )
        lines = share // streams // CACHE_LINE - 3  # so that streams do not share cache sets

        def read(ith: int) -> None:
            start = self._data[ith * share :]
            kernel(_address(start), _address(self._totals[ith]), lines, _address(start[FETCH_BYTES:]))

        return float(self._threads * streams * lines * CACHE_LINE / self._time(read))

    def _time(self, work: Callable[[int], object]) -> float:
        together = threading.Barrier(self._threads)

        def timed(ith: int) -> tuple[float, float]:
            together.wait()
            start = time.perf_counter()
            work(ith)
            return start, time.perf_counter()

        with ThreadPoolExecutor(self._threads) as pool:
            return float(np.ptp(list(pool.map(timed, range(self._threads)))))


def _address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data + -array.ctypes.data % CACHE_LINE)
