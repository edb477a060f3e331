"""The search, on a made-up machine whose speeds are a formula with noise."""

import math
import random
from dataclasses import replace
from functools import partial

import pytest

from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.machine import PLATFORMS
from rowloom.codegen.library.records import store
from rowloom.codegen.tuning.jobs import Heads
from rowloom.codegen.tuning.search import Search
from rowloom.codegen.tuning.steps import ModelFile
from rowloom.codegen.tuning.subjects import subjects_of
from rowloom.codegen.tuning.trials import Trials
from rowloom.codegen.workload import workload_of_formats, workload_of_model
from rowloom.runtime import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from tiny_models import write_model

pytestmark = pytest.mark.usefixtures("home")
TARGET = TARGETS["avx512bf16"]
CPU = Cpu("Made up", TARGET.features, (32768, 1 << 20, 1 << 25))
MODEL = ModelFile("model.gguf", ("Q6_0_R4",), 1, 1)
UNROLLED, LOOPED = {"streams": 2, "prefetch_bytes": 4096}, {"batch_streams": 1, "batch_prefetch_bytes": 24576}
PANELS = {"winograd_steps": 2}
BEST = UNROLLED | LOOPED | PANELS


def cost(tiles, tokens):
    """Each setting costs a fifth more for each doubling by which it misses its best value."""
    best = UNROLLED if tokens <= 3 else LOOPED if tokens <= 16 else PANELS
    misses = [abs(math.log2((getattr(tiles, name) or 0.5) / value)) for name, value in best.items()]
    return 1.2 ** sum(misses)


class MadeUpDevice:
    """A library is its TileSettings."""

    cpu, platform = CPU, PLATFORMS["linux-x86_64"]

    def __init__(self, fault=lambda tiles: None, layout="Q6_0_W16", step_cost=cost):
        self.noise, self.samples = random.Random(0), 0
        self.fault, self.best_layout, self.step_cost = fault, layout, step_cost

    def link_all(self, candidates):
        every = [classes["long"] for contents in candidates for classes in contents.matmul_tiles.values()]
        if "compile" in map(self.fault, every):
            raise ChildProcessError("generating it failed")
        return [contents.settings for contents in candidates]

    def build(self, target, formats, records):
        return store.settings_from(CPU, records, target, [*formats, "Q6_0_W16"], 2)

    def ask(self, method, library, job, patient=False):
        self.samples += 1
        if method == "step_seconds":
            layout = tiles_of(library.kernels, "Q6_0_R4").layout or "Q6_0_W16"
            return self._seconds(
                layout, sum(self.step_cost(tiles_of(library.kernels, layout), tokens) for tokens in job)
            )
        tiles = tiles_of(library, job.format)
        if self.fault(tiles) == method:
            raise ChildProcessError("it crashed or hung")
        if method == "is_right":
            return self.fault(tiles) != "wrong"
        return self._seconds(job.format, job.multiply_adds / 1e11 * cost(tiles, job.tokens))

    def _seconds(self, layout, seconds):
        return seconds * (1 if layout == self.best_layout else 4) * self.noise.uniform(1, 1.02)


def tiles_of(settings, layout):
    return settings.matmul_tiles(TARGET, FORMATS[layout], "long")


def searched(device, deadline=math.inf, tick=lambda: None, model=None):
    workload = dict(list(workload_of_formats(["Q6_0_R4"]).items())[:1])
    subjects = partial(subjects_of, workload, None, TARGET, 2, False)
    search = Search(Trials(device, TARGET, 2), subjects, model, tick)
    search.run(deadline)
    return search


def saved(format="Q6_0_W16"):
    (record,) = (record for record in store.stored_records(CPU) if record.task.format == format)
    return record


def has(record, settings):
    return all(getattr(record.tuned, name) == value for name, value in settings.items())


def test_it_finds_the_best_and_changes_nothing_else():
    search, record = searched(MadeUpDevice(), model=MODEL), saved()
    assert has(record, BEST) and record.settings.keys() <= {*BEST, "tile_tokens"}
    assert not search.unsearched() and not saved("Q6_0_R4").settings
    gain = cost(record.defaults, 512)
    assert record.speeds["prompt"].after / record.speeds["prompt"].before == pytest.approx(gain, 0.02)
    assert search.step_gains(math.inf)["prompt"] == pytest.approx(gain, 0.02)


@pytest.mark.parametrize("layout", ["Q6_0_W8", "Q6_0_R4"])
def test_it_chooses_a_layout_and_tunes_its_tiles(layout):
    searched(MadeUpDevice(layout=layout), model=MODEL)
    assert saved("Q6_0_R4").tuned.layout == layout and has(saved(layout), PANELS | {"batch_streams": 1})


def test_what_wins_only_on_the_kernels_is_never_saved():
    def step_cost(tiles, tokens):
        return cost(tiles, tokens) * (3 if tiles.batch_streams == 1 else 1)

    def tick():
        assert all(record.tuned.batch_streams == 2 for record in store.stored_records(CPU))

    searched(MadeUpDevice(step_cost=step_cost), tick=tick, model=MODEL)
    assert has(saved(), BEST | {"batch_streams": 2})


def test_faster_prompts_may_not_slow_generation():
    def step_cost(tiles, tokens):
        return cost(tiles, tokens) * (1.1 if tokens == 1 and tiles.winograd_steps == 2 else 1) ** 4

    searched(MadeUpDevice(step_cost=step_cost), model=MODEL)
    assert saved().tuned.winograd_steps == saved().defaults.winograd_steps != 2


def test_a_model_that_does_not_run_here_is_tuned_on_its_kernels(capsys):
    def step_cost(*_):
        raise RowloomError("no such architecture")

    search = searched(MadeUpDevice(step_cost=step_cost), model=MODEL)
    (line,) = capsys.readouterr().err.splitlines()
    assert has(saved(), BEST) and "not confirmed" in line and not search.step_gains(math.inf)


def test_an_interrupt_keeps_what_was_finished_and_the_next_run_resumes():
    whole, turns = MadeUpDevice(), iter(range(9))
    with pytest.raises(StopIteration):
        searched(MadeUpDevice(), tick=lambda: next(turns))
    assert saved().searched[0] == "batch_streams" and saved().settings["batch_streams"] == 1
    assert not has(saved(), BEST)
    searched(whole)
    again = MadeUpDevice()
    searched(again)
    assert has(saved(), BEST) and again.samples == 0 < whole.samples


def test_it_recovers_from_poor_tiles():
    searched(MadeUpDevice())
    poor = {"winograd_steps": 0, "tile_tokens": 1, "streams": 4, "prefetch_bytes": 1024}
    store.save(replace(saved(), settings=poor, searched=()))
    searched(MadeUpDevice())
    assert has(saved(), BEST)


@pytest.mark.parametrize("fault", ["wrong", "compile", "is_right", "seconds"])
def test_a_fast_candidate_that_is_wrong_or_crashes_costs_only_itself(fault, capsys):
    searched(MadeUpDevice(lambda tiles: fault if tiles.batch_streams == 1 else None))
    assert has(saved(), BEST | {"batch_streams": 2})
    assert "Skipping a candidate" in capsys.readouterr().err


@pytest.mark.parametrize("answers", [0, 9, 60])
def test_a_lost_link_ends_the_search_and_spoils_no_record(answers):
    searched(MadeUpDevice()).forget_progress()
    before, device, left = saved(), MadeUpDevice(), iter(range(answers))

    def ask(*arguments):
        if next(left, None) is None:
            raise ChildProcessError("it crashed or hung")
        return MadeUpDevice.ask(device, *arguments)

    device.ask = ask
    with pytest.raises(RowloomError, match="what was finished is kept"):
        searched(device)
    assert saved().settings == before.settings and len(saved().searched) < 3


def test_a_budget_that_is_already_spent_still_finishes_one_knob():
    search = searched(MadeUpDevice(), deadline=0, model=MODEL)
    assert (saved().searched, saved().tuned.batch_streams) == (("batch_streams",), 1)
    assert saved().speeds and search.unsearched()


def test_a_models_costliest_kernels_come_first(tmp_path):
    tensors = {f"blk.{n}.ffn_up_exps.weight": (8, (128, 4096, 8), bytes(8 * 4096 * 4 * 34)) for n in (0, 1)}
    with GgufFile.open(write_model(tmp_path / "model.gguf", "qwen3moe", tensors=tensors)) as file:
        subjects = subjects_of(workload_of_model(file), Heads(4, 2, 64), TARGET, 2, True, {})
    names = [str(subject.task) for subject in subjects]
    assert names[:2] == ["matmul Q8_0_W16 short", "matmul Q8_0 short"]
    assert {"attention", "matmul F32_W16 short", "threads Q8_0 128"} <= {*names}
    ((_, job),) = subjects[0].jobs(None, 512)
    assert (job.matrix.rows, job.matrix.cols, job.tokens) == (4096, 128, 512 * 3 // 8)
