"""The search: one knob at a time. Its best value on the kernels alone is confirmed on a model, then saved."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rowloom.codegen.library.records.record import Record, SpeedChange, Task
from rowloom.codegen.system.progress import note
from rowloom.codegen.tuning.comparison import MOST_LOSS, speed_up, wins
from rowloom.codegen.tuning.steps import ModelFile
from rowloom.codegen.tuning.subjects import GENERATION, PROMPT, SHORT_PROMPT, WORKLOADS, Knob, Subject
from rowloom.codegen.tuning.trials import Trials
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import default_threads

KNOB_SECONDS = 3  # about what one takes


class Search:
    def __init__(
        self,
        trials: Trials,
        subjects_for: Callable[[Mapping[Task, Record]], Sequence[Subject]],
        model: ModelFile | None,
        tick: Callable[[], None],
    ) -> None:
        self.trials, self.model, self.tick = trials, model, tick
        self._subjects_for = subjects_for
        self.has_gained = False

    @property
    def subjects(self) -> Sequence[Subject]:
        return self._subjects_for(self.trials.records)

    @property
    def records(self) -> list[Record]:
        tasks = dict.fromkeys(subject.task for subject in self.subjects)
        return [self.trials.records[task] for task in tasks if task in self.trials.records]

    def unsearched(self) -> list[tuple[Subject, Knob]]:
        searched = {record.task: record.searched for record in self.records}
        return [
            (subject, knob)
            for subject in self.subjects
            for knob in subject.knobs
            if knob.name not in searched.get(subject.task, ())
        ]

    def forget_progress(self) -> None:
        for record in self.records:
            self.trials.save(replace(record, searched=()))

    def run(self, deadline: float) -> None:
        """Subjects share the time by their cost. The first knob is finished however late it gets."""
        spent: dict[Task, float] = defaultdict(float)
        limit = math.inf
        while (waiting := self.unsearched()) and time.monotonic() < limit:
            subject, knob = min(waiting, key=lambda each: (spent[each[0].task] + KNOB_SECONDS) / each[0].cost)
            start = time.monotonic()
            try:
                self._turn(subject, knob, limit)
            except ChildProcessError as error:
                raise RowloomError(
                    f"cannot measure {subject.task} any more ({error}); what was finished is kept, "
                    "so check the machine's memory and any --rpc link, and run the command again"
                ) from None
            spent[subject.task] += time.monotonic() - start
            limit = deadline

    def step_gains(self, deadline: float) -> dict[str, float]:
        """Of the model's whole steps with all its records, over those with none."""
        gains: dict[str, float] = {}
        untuned = [self.trials.untuned(task) for task in self.trials.records]
        for name, steps in WORKLOADS.items():
            if self.model and self.has_gained:
                share = (deadline - time.monotonic()) / (len(WORKLOADS) - len(gains))
                timers = [self.trials.step_timer(self.model, side, steps) for side in (untuned, self.records)]
                gains[name] = speed_up(timers[0], timers[1], deadline=time.monotonic() + share)
        return gains

    def _turn(self, subject: Subject, knob: Knob, deadline: float) -> None:
        start = self.trials.incumbent(subject.task)
        best, finished = self._climb(subject, knob, start, deadline)
        if best != start and not self._is_confirmed(subject, knob, start, best, deadline):
            best = start
        self.has_gained |= best != start
        if finished or best != start:
            speeds = best.speeds if best.speeds and best == start else self._speeds(subject, best)
            searched = (*best.searched, knob.name) if finished else best.searched
            self.trials.save(replace(best, searched=searched, speeds=speeds))

    def _climb(self, subject: Subject, knob: Knob, best: Record, deadline: float) -> tuple[Record, bool]:
        """The fastest that the knob leads to, and whether there was time to try all."""
        tried = {best.tuned}
        while options := [each for each in dict.fromkeys(knob.options(best.tuned)) if each not in tried]:
            candidates = [best.with_tuned(option) for option in options[: default_threads()]]
            if time.monotonic() < deadline:
                self.trials.prepare(subject, candidates)
            for candidate in candidates:
                if time.monotonic() > deadline:
                    return best, False
                tried.add(candidate.tuned)
                if self._beats(subject, knob, best, candidate):
                    best = candidate
                self.tick()
        return best, True

    def _beats(self, subject: Subject, knob: Knob, incumbent: Record, candidate: Record) -> bool:
        timer = self.trials.kernel_timer
        try:
            old, new = (timer(subject, side, knob.wins_at) for side in (incumbent, candidate))
            if not wins(old, new, knob.least_gain):
                return False
            self.trials.check(subject, candidate)
            others = (
                [timer(subject, side, steps) for side in (incumbent, candidate)] for steps in knob.holds_at
            )
            return all(speed_up(old, new, MOST_LOSS) >= MOST_LOSS for old, new in others)
        except ChildProcessError as error:
            self._skip(subject, error)
            return False

    def _is_confirmed(
        self, subject: Subject, knob: Knob, incumbent: Record, candidate: Record, deadline: float
    ) -> bool:
        """Whole steps must gain where the kernels did, and the other kind of step must not lose."""
        if not self.model:
            return True
        others = [record for record in self.records if record.task != subject.task]
        bars = {
            knob.wins_at: subject.least_step_gain,
            GENERATION if knob.wins_at == PROMPT else SHORT_PROMPT: MOST_LOSS,
        }
        try:
            for steps, bar in bars.items():
                old, new = (
                    self.trials.step_timer(self.model, [*others, side], steps)
                    for side in (incumbent, candidate)
                )
                if speed_up(old, new, bar, deadline) < bar:
                    return False
                self.tick()
        except ChildProcessError as error:
            self._skip(subject, error)
            return False
        except RowloomError as error:  # another runtime may still use the kernels
            note(f"Results are not confirmed on whole steps, since the model does not run here: {error}")
            self.model = None
        return True

    def _speeds(self, subject: Subject, record: Record) -> dict[str, SpeedChange]:
        """For the report: the kernels alone, untuned and tuned."""
        untuned, speeds = self.trials.untuned(subject.task), {}
        for name, steps in WORKLOADS.items():
            old, new = (self.trials.kernel_timer(subject, side, steps) for side in (untuned, record))
            jobs = [each for tokens in steps for each in subject.jobs(untuned.tuned, tokens)]
            work = sum(count * job.multiply_adds for count, job in jobs)
            rate = work / statistics.median(old() for _ in range(3)) / 1e9
            gain = speed_up(old, new) if record.changes else 1
            speeds[name] = SpeedChange(float(f"{rate:.4g}"), float(f"{rate * gain:.4g}"))
        return speeds

    def _skip(self, subject: Subject, error: ChildProcessError) -> None:
        """If the default fails too, the fault is the machine's or the link's, and the search must end."""
        self.trials.check(subject, self.trials.untuned(subject.task))
        note(f"Skipping a candidate for {subject.task}: {error}")
