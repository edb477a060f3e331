"""One run of the tuner, from a model or formats to records."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial

import filelock

from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.layouts import find_formats
from rowloom.codegen.library.machine import find_targets, require_target
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import Record
from rowloom.codegen.loading import formats_in
from rowloom.codegen.model_source import resolve_model
from rowloom.codegen.system import cache
from rowloom.codegen.system.progress import note, timed_bar
from rowloom.codegen.tuning.device import Device
from rowloom.codegen.tuning.jobs import Heads
from rowloom.codegen.tuning.search import Search
from rowloom.codegen.tuning.steps import ModelFile
from rowloom.codegen.tuning.subjects import subjects_of
from rowloom.codegen.tuning.trials import Trials
from rowloom.codegen.workload import COMMON_FORMATS, Workload, workload_of_formats, workload_of_model
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.native.cores import thread_count
from rowloom.runtime.nn.hyperparameters import Hyperparameters

USUAL_HEADS = Heads(32, 8, 128)
CLOSING_SECONDS = 2  # for the candidate in work
SUMMARY_SHARE = 0.05  # of the budget, for timing a model before and after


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
        workload, heads, file = _workload(model, formats)
        if file and address:
            note("The model cannot run behind --rpc, so results are not confirmed on its whole steps.")
        pool = device.threads if threads is None else thread_count(threads)
        choose_threads = threads is None and model is not None
        subjects = partial(subjects_of, workload, heads, target, pool, choose_threads)
        with _alone(device.cpu):
            start = time.monotonic()
            with timed_bar(f"Tuning {target.name} on {pool} threads", start, budget) as tick:
                search = Search(Trials(device, target, pool), subjects, None if address else file, tick)
                if again:
                    search.forget_progress()
                end = start + budget
                search.run(end - CLOSING_SECONDS - (SUMMARY_SHARE * budget if search.model else 0))
                gains = search.step_gains(end)
    if gains:
        figures = ", ".join(f"{name} {gain - 1:+.0%}" for name, gain in gains.items())
        note(f"Whole steps of the model, tuned against untuned: {figures}.")
    if left := len(search.unsearched()):
        how = "without --again" if again else "again"
        note(f"The budget ended with {left} knobs left to search; run this {how} to go on.")
    return device.cpu, search.records


def _workload(model: str | None, formats: str | None) -> tuple[Workload, Heads | None, ModelFile | None]:
    if model is None:
        if not formats:
            return workload_of_formats(COMMON_FORMATS), USUAL_HEADS, None
        find_formats(formats)  # refuses those without kernels
        return workload_of_formats(formats.split(",")), None, None
    with GgufFile.open(resolve_model(model)) as file:
        workload, heads = workload_of_model(file), None
        if not workload:
            raise file.error("it has no matrix in a supported format; `codegen info` lists the formats")
        with contextlib.suppress(RowloomError):  # another runtime may still use the matrices' kernels
            sizes = Hyperparameters(file, None)
            heads = Heads(sizes.heads, sizes.kv_heads, sizes.head_size)
        size = sum(tensor.data.size for tensor in file.tensors.values())
        multiply_adds = sum(shapes.total() for shapes in workload.values())
        return workload, heads, ModelFile(file.path, tuple(formats_in(file)), size, multiply_adds)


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
