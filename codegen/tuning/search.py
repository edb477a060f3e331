"""The search: one knob at a time, with each candidate checked, then timed against the incumbent."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import Record, SpeedChange, Task
from rowloom.codegen.system.progress import note
from rowloom.codegen.tuning import comparison
from rowloom.codegen.tuning.device import Device
from rowloom.codegen.tuning.subjects import GENERATION, PROMPT, Knob, Settings, Subject
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import default_threads
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.settings import TileSettings

REPORT_ROUNDS = 7


class Search:
    def __init__(
        self, device: Device, target: Target, threads: int, reference: Path, tick: Callable[[], None]
    ) -> None:
        """`reference` is a build that runs here. It decodes the weights that results are checked against."""
        self.reference = reference
        self.device, self.target, self.threads, self.tick = device, target, threads, tick
        mine = [
            r for r in store.stored_records(device.cpu) if (r.target, r.threads) == (target.name, threads)
        ]
        self.records: dict[Task, Record] = {record.task: record for record in mine}
        self._libraries: dict[str, Path] = {}
        self._verdicts: dict[tuple[Task, Settings], bool] = {}

    def run(self, subjects: Sequence[Subject], deadline: float) -> None:
        """Each subject gets a share of the time by its cost, and what one leaves goes to the others."""
        while (waiting := list(filter(self._unfinished, subjects))) and time.monotonic() < deadline:
            for index, subject in enumerate(waiting):
                share = subject.cost / sum(each.cost for each in waiting[index:])
                if (now := time.monotonic()) > deadline:
                    return
                try:
                    self._visit(subject, now + share * (deadline - now), deadline)
                except ChildProcessError as error:
                    raise RowloomError(
                        f"cannot measure {subject.task} any more ({error}); what was finished is kept, "
                        "so check the machine's memory and any --rpc link, and run the command again"
                    ) from None

    def forget_progress(self, subjects: Sequence[Subject]) -> None:
        for subject in subjects:
            if subject.task in self.records:
                self._save(replace(self.records[subject.task], searched=()))

    def _unfinished(self, subject: Subject) -> bool:
        return bool(self.unsearched(subject)) or not self.records[subject.task].speeds

    def unsearched(self, subject: Subject) -> list[Knob]:
        """Those that have waited longest come first."""
        record = self.records.get(subject.task)
        names, searched = [knob.name for knob in subject.knobs], record.searched if record else ()
        start = names.index(searched[-1]) + 1 if searched and searched[-1] in names else 0
        return [knob for knob in subject.knobs[start:] + subject.knobs[:start] if knob.name not in searched]

    def _visit(self, subject: Subject, pause: float, deadline: float) -> None:
        if not self._is_right(subject, self._incumbent(subject)):
            self._keep(subject, subject.default, ())
        while knobs := self.unsearched(subject):
            self._turn(subject, knobs[0], deadline)
            if time.monotonic() > pause:
                break
        if subject.task in self.records:
            self._compare_with_default(subject)

    def _turn(self, subject: Subject, knob: Knob, deadline: float) -> None:
        start = self._incumbent(subject)
        options = [option for option in dict.fromkeys(knob.options(start)) if option != start]
        for index, option in enumerate(options):
            if time.monotonic() > deadline:
                return
            if index % default_threads() == 0:
                with contextlib.suppress(ChildProcessError):  # the one at fault fails again below
                    self._link(subject, options[index : index + default_threads()])
            if self._is_right(subject, option) and self._beats(subject, knob, option):
                # What was best for the old settings may not be for these.
                work = knob.judged_at(start, option)[0]
                apart = {k.name for k in subject.knobs if k.judged_at(start, start)[0] != work}
                self._keep(subject, option, tuple(name for name in self._searched(subject) if name in apart))
            self.tick()
        self._keep(subject, self._incumbent(subject), (*self._searched(subject), knob.name))

    def _beats(self, subject: Subject, knob: Knob, option: Settings) -> bool:
        sides = self._incumbent(subject), option
        first, *others = (
            [partial(self._seconds, subject, side, tokens) for side in sides]
            for tokens in knob.judged_at(*sides)
        )
        least = (
            comparison.LEAST_MEMORY_GAIN if knob.judged_at(*sides)[0] == GENERATION else comparison.LEAST_GAIN
        )
        try:
            return comparison.wins(first[0], first[1], least) and all(
                comparison.holds(*timers) for timers in others
            )
        except ChildProcessError as error:
            self._skip(subject, error)
            return False

    def _compare_with_default(self, subject: Subject) -> None:
        """For the report. Settings that have ended up slower than the default give way to it."""
        sides, speeds = (subject.default, self._incumbent(subject)), {}
        for name, tokens in (("prompt", PROMPT), ("generation", GENERATION)):
            old, new = (partial(self._seconds, subject, side, tokens) for side in sides)
            pairs = [comparison.take_turns(old, new, turn) for turn in range(REPORT_ROUNDS)]
            gain = statistics.median(before / after for before, after in pairs) if sides[0] != sides[1] else 1
            if gain < 1 and comparison.wins(new, old):
                self._keep(subject, subject.default, self._searched(subject))
                return self._compare_with_default(subject)
            work = sum(count * job.multiply_adds for count, job in subject.jobs(subject.default, tokens))
            rate = work / statistics.median(before for before, _ in pairs) / 1e9
            speeds[name] = SpeedChange(float(f"{rate:.4g}"), float(f"{rate * gain:.4g}"))
        self._save(replace(self.records[subject.task], speeds=speeds))

    def _seconds(self, subject: Subject, settings: Settings, tokens: int) -> float:
        (library,) = self._link(subject, [settings])
        jobs = subject.jobs(settings, tokens)
        return sum(count * float(self.device.ask("seconds", library, job)) for count, job in jobs)

    def _is_right(self, subject: Subject, settings: Settings) -> bool:
        if (key := (subject.task, settings)) not in self._verdicts:
            try:
                self._check(subject, settings)
                self._verdicts[key] = True
            except ChildProcessError as error:
                self._skip(subject, error)
                self._verdicts[key] = False
        return self._verdicts[key]

    def _check(self, subject: Subject, settings: Settings) -> None:
        (library,) = self._link(subject, [settings])
        if not all(
            self.device.ask("is_right", library, job, self.reference) for job in subject.checks(settings)
        ):
            raise ChildProcessError("its results are wrong")

    def _skip(self, subject: Subject, error: ChildProcessError) -> None:
        """If the default fails too, the fault is the machine's or the link's, and the search must end."""
        self._check(subject, subject.default)
        note(f"Skipping a candidate for {subject.task}: {error}")

    def _link(self, subject: Subject, options: Sequence[Settings]) -> list[Path]:
        wanted = [subject.library(option, self._settings_so_far(subject)) for option in options]
        missing = {repr(each): each for each in wanted if repr(each) not in self._libraries}
        contents = [Contents(self.target, self.device.platform, *each) for each in missing.values()]
        self._libraries |= zip(missing, self.device.link_all(contents), strict=True)
        return [self._libraries[repr(each)] for each in wanted]

    def _settings_so_far(self, subject: Subject) -> TileSettings:
        """What the other subjects have reached."""
        others = [record for task, record in self.records.items() if task != subject.task]
        formats = [record.task.format for record in others]
        return store.settings_from(self.device.cpu, others, self.target, formats, self.threads)

    def _incumbent(self, subject: Subject) -> Settings:
        record = self.records.get(subject.task)
        return record.tuned if record else subject.default

    def _searched(self, subject: Subject) -> tuple[str, ...]:
        return self.records[subject.task].searched if subject.task in self.records else ()

    def _keep(self, subject: Subject, settings: Settings, searched: tuple[str, ...]) -> None:
        self._save(
            Record(
                cpu=self.device.cpu,
                platform=self.device.platform.name,
                target=self.target.name,
                threads=self.threads,
                task=subject.task,
                settings=asdict(settings),
                searched=searched,
            )
        )

    def _save(self, record: Record) -> None:
        store.save(record)
        self.records[record.task] = record
