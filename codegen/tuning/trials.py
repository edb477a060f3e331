"""Timers and checks for candidates. A candidate is a record, which stands in for its task's saved one."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import THREADS, Record, Task, ThreadCounts
from rowloom.codegen.tuning.comparison import Timer
from rowloom.codegen.tuning.device import Device
from rowloom.codegen.tuning.steps import LoadedWith, ModelFile
from rowloom.codegen.tuning.subjects import Steps, Subject
from rowloom.schedules.targets import Target


class Trials:
    def __init__(self, device: Device, target: Target, threads: int) -> None:
        self.device, self.target, self.threads = device, target, threads
        stored = store.stored_records(device.cpu)
        self.records = {r.task: r for r in stored if (r.target, r.threads) == (target.name, threads)}
        self._libraries: dict[str, Path] = {}

    def untuned(self, task: Task) -> Record:
        return Record(
            cpu=self.device.cpu,
            platform=self.device.platform.name,
            target=self.target.name,
            threads=self.threads,
            task=task,
            settings={},
        )

    def incumbent(self, task: Task) -> Record:
        """What a build would use now."""
        return store.with_lent_tiles(self.records, [task.format]).get(task) or self.untuned(task)

    def save(self, record: Record) -> None:
        store.save(record)
        self.records[record.task] = record

    def kernel_timer(self, subject: Subject, candidate: Record, steps: Steps) -> Timer:
        """Times the subject's share of these steps."""
        (library,) = self._link(subject, [candidate])
        jobs = [each for tokens in steps for each in subject.jobs(candidate.tuned, tokens)]
        return lambda: sum(count * float(self.device.ask("seconds", library, job)) for count, job in jobs)

    def step_timer(self, model: ModelFile, candidates: Sequence[Record], steps: Steps) -> Timer:
        """Times whole steps of a model, on the library that `codegen build` would make."""
        records = self.records | {candidate.task: candidate for candidate in candidates}
        counts = [each.tuned for each in candidates if each.task.kind == THREADS]
        threads = counts[0] if counts else ThreadCounts(self.threads, self.threads)
        kernels = self.device.build(self.target, model.formats, list(records.values()))
        return partial(
            self.device.ask, "step_seconds", LoadedWith(model, kernels, threads), steps, patient=True
        )

    def check(self, subject: Subject, candidate: Record) -> None:
        (library,) = self._link(subject, [candidate])
        if not all(self.device.ask("is_right", library, job) for job in subject.checks(candidate.tuned)):
            raise ChildProcessError("its results are wrong")

    def prepare(self, subject: Subject, candidates: Sequence[Record]) -> None:
        """Compile several at once. One that fails will fail again when its turn comes."""
        with contextlib.suppress(ChildProcessError):
            self._link(subject, candidates)

    def _link(self, subject: Subject, candidates: Sequence[Record]) -> list[Path]:
        wanted = []
        for candidate in candidates:
            formats, records = subject.formats(candidate.tuned), self.records | {candidate.task: candidate}
            tiles = store.settings_from(
                self.device.cpu, [*records.values()], self.target, formats, self.threads
            )
            wanted.append((formats, tiles))
        if missing := {repr(each): each for each in wanted if repr(each) not in self._libraries}:
            contents = [Contents(self.target, self.device.platform, *each) for each in missing.values()]
            self._libraries |= zip(missing, self.device.link_all(contents), strict=True)
        return [self._libraries[repr(each)] for each in wanted]
