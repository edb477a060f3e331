"""One run of the tuner, from a model or formats to records."""

import contextlib
import time
from collections.abc import Iterator

import filelock

from rowloom.codegen.library.builder import build
from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.layouts import find_formats
from rowloom.codegen.library.machine import find_targets, require_target
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import Record
from rowloom.codegen.model_source import resolve_model
from rowloom.codegen.system import cache
from rowloom.codegen.system.progress import note, timed_bar
from rowloom.codegen.tuning.device import Device
from rowloom.codegen.tuning.jobs import Heads
from rowloom.codegen.tuning.search import Search
from rowloom.codegen.tuning.subjects import subjects_of
from rowloom.codegen.workload import COMMON_FORMATS, Workload, workload_of_formats, workload_of_model
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.native.cores import thread_count
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.schedules.targets import Target

USUAL_HEADS = Heads(32, 8, 128)
CLOSING_SECONDS = 2  # for the candidate in work and the last comparison


def tune(
    model: str | None,
    formats: str | None,
    target_name: str,
    threads: int | None,
    budget: float,
    address: str | None,
    again: bool,
) -> tuple[Cpu, list[Record]]:
    """The CPU that was tuned, and its records for the model or formats."""
    with cache.scratch() as work, contextlib.closing(Device(address, work)) as device:
        target, *others = find_targets(target_name, device.cpu)
        if others:
            raise RowloomError("tune one target at a time")
        require_target(target, device.cpu, "tune on a machine that has it, or with --rpc")
        workload, heads = _workload(model, formats, target)
        pool = device.threads if threads is None else thread_count(threads)
        choose_threads = threads is None and model is not None
        subjects = subjects_of(workload, heads, target, device.cpu.hardware, pool, choose_threads)
        with _alone(device.cpu):
            start = time.monotonic()
            reference = build("native", {name for key in workload for name in key[:2]})
            with timed_bar(f"Tuning {target.name} on {pool} threads", start, budget) as tick:
                search = Search(device, target, pool, reference, tick)
                if again:
                    search.forget_progress(subjects)
                search.run(subjects, start + budget - CLOSING_SECONDS)
    if left := sum(len(search.unsearched(subject)) for subject in subjects):
        note(f"{left} knobs are left to search; run this {'without --again' if again else 'again'} to go on.")
    return device.cpu, [search.records[each.task] for each in subjects if each.task in search.records]


def _workload(model: str | None, formats: str | None, target: Target) -> tuple[Workload, Heads | None]:
    if model is None:
        if not formats:
            return workload_of_formats(COMMON_FORMATS, target), USUAL_HEADS
        find_formats(formats)  # refuses those without kernels
        return workload_of_formats(formats.split(","), target), None
    with GgufFile.open(resolve_model(model)) as file:
        workload, heads = workload_of_model(file, target), None
        if not workload:
            raise file.error("it has no matrix in a supported format; `codegen info` lists the formats")
        with contextlib.suppress(RowloomError):  # another runtime may still use the matrices' kernels
            sizes = Hyperparameters(file, None)
            heads = Heads(sizes.heads, sizes.kv_heads, sizes.head_size)
    return workload, heads


@contextlib.contextmanager
def _alone(cpu: Cpu) -> Iterator[None]:
    """Two tuners would spoil each other's timings."""
    lock = filelock.FileLock(store.folder_of(cpu).with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        note("Waiting for another `codegen tune` of this CPU to end")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
