"""The search, on a made-up machine whose speeds are a formula with noise."""

import math
import random
from dataclasses import asdict, replace

import pytest

from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.machine import PLATFORMS
from rowloom.codegen.library.records import store
from rowloom.codegen.tuning import comparison
from rowloom.codegen.tuning.jobs import Heads
from rowloom.codegen.tuning.search import Search
from rowloom.codegen.tuning.subjects import subjects_of
from rowloom.codegen.workload import workload_of_formats, workload_of_model
from rowloom.runtime import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.schedules.targets import TARGETS
from tiny_models import write_model

pytestmark = pytest.mark.usefixtures("home")
TARGET = TARGETS["avx512bf16"]
CPU = Cpu("Made up", TARGET.features, (32768, 1 << 20, 1 << 25))
BEST = {"winograd_steps": 2, "panel_columns": 1024, "token_block": 128, "streams": 2, "prefetch_bytes": 2048}


class MadeUpDevice:
    cpu, platform = CPU, PLATFORMS["linux-x86_64"]

    def __init__(self, fault=lambda tiles: None):
        self.noise, self.fault, self.samples = random.Random(0), fault, 0

    def link_all(self, candidates):
        libraries = [next(iter(contents.matmul_tiles.values()))["long"] for contents in candidates]
        if "compile" in map(self.fault, libraries):
            raise ChildProcessError("generating it failed")
        return libraries

    def ask(self, method, tiles, job, *_):
        if self.fault(tiles) == method:
            raise ChildProcessError("it crashed or hung")
        if method == "is_right":
            return self.fault(tiles) != "wrong"
        self.samples += 1
        names = (
            ("streams", "prefetch_bytes")
            if job.tokens < 9
            else ("winograd_steps", "panel_columns", "token_block")
        )
        misses = sum(getattr(tiles, name) != BEST[name] for name in names)
        return job.multiply_adds / 1e11 * 1.2**misses * self.noise.uniform(1, 1.05)


def searched(device, deadline=math.inf, tick=lambda: None):
    workload = dict(list(workload_of_formats(["Q6_0_R4"], TARGET).items())[:1])
    subject = subjects_of(workload, None, TARGET, CPU.hardware, 2, False)[0]
    search = Search(device, TARGET, 2, None, tick)
    search.run([subject], deadline)
    return search.records.get(subject.task), subject


def test_it_finds_the_best_and_changes_nothing_else():
    record, subject = searched(MadeUpDevice())
    changed = {name for name, value in asdict(subject.default).items() if record.settings[name] != value}
    assert record.settings.items() >= BEST.items()
    assert changed <= {*BEST, "tile_tokens"}
    assert record.speeds["prompt"].after / record.speeds["prompt"].before == pytest.approx(1.2**3, 0.05)
    assert store.stored_records(CPU) == [record]


def test_an_interrupt_keeps_what_was_finished_and_the_next_run_resumes():
    whole, turns = MadeUpDevice(), iter(range(12))
    with pytest.raises(StopIteration):
        searched(MadeUpDevice(), tick=lambda: next(turns))
    (kept,) = store.stored_records(CPU)
    assert kept.searched[:2] == ("variant", "streams") and kept.settings["winograd_steps"] == 2
    assert searched(whole)[0].settings.items() >= BEST.items()
    again = MadeUpDevice()
    searched(again)
    assert again.samples == 0 < whole.samples


def test_it_recovers_from_poor_tiles():
    record, _ = searched(MadeUpDevice())
    poor = {"winograd_steps": 0, "tile_tokens": 1, "panel_columns": 128, "token_block": 32, "streams": 4}
    store.save(replace(record, settings=record.settings | poor, searched=()))
    assert searched(MadeUpDevice())[0].settings.items() >= BEST.items()


@pytest.mark.parametrize("fault", ["wrong", "compile", "is_right", "seconds"])
def test_a_fast_candidate_that_is_wrong_or_crashes_costs_only_itself(fault, capsys):
    record, _ = searched(MadeUpDevice(lambda tiles: fault if tiles.token_block == 128 else None))
    assert record.settings.items() >= (BEST | {"token_block": 512}).items()
    assert "Skipping a candidate" in capsys.readouterr().err


@pytest.mark.parametrize("answers", [0, 9, 60])
def test_a_lost_link_ends_the_search_and_spoils_no_record(answers):
    record = replace(searched(MadeUpDevice())[0], searched=())
    store.save(record)
    device, left = MadeUpDevice(), iter(range(answers))

    def ask(*arguments):
        if next(left, None) is None:
            raise ChildProcessError("it crashed or hung")
        return MadeUpDevice.ask(device, *arguments)

    device.ask = ask
    with pytest.raises(RowloomError, match="what was finished is kept"):
        searched(device)
    (kept,) = store.stored_records(CPU)
    assert kept.settings == record.settings and len(kept.searched) < 3


def test_no_time_is_no_work():
    device = MadeUpDevice()
    assert (searched(device, deadline=0)[0], device.samples) == (None, 0)


def test_noise_and_drift_win_no_comparison_but_a_small_gain_does():
    noise, clock = random.Random(0), iter(range(10**6))

    def timer(seconds):
        return lambda: seconds * noise.lognormvariate(0, 0.02) * (1.5 + math.sin(next(clock) / 200))

    assert sum(comparison.wins(timer(1), timer(1)) for _ in range(300)) <= 2
    assert sum(comparison.wins(timer(1), timer(0.93)) for _ in range(100)) >= 95


def test_a_models_costliest_kernels_come_first(tmp_path):
    tensors = {f"blk.{n}.ffn_up_exps.weight": (8, (128, 4096, 8), bytes(8 * 4096 * 4 * 34)) for n in (0, 1)}
    with GgufFile.open(write_model(tmp_path / "model.gguf", "qwen3moe", tensors=tensors)) as file:
        subjects = subjects_of(
            workload_of_model(file, TARGET), Heads(4, 2, 64), TARGET, CPU.hardware, 2, True
        )
    names = [str(subject.task) for subject in subjects]
    assert names[:3] == ["matmul Q8_0_W16 short", "attention", "matmul F32_W16 short"]
    assert "matmul Q8_0 short" in names and names[-1] == "threads Q8_0_W16 128"
    ((_, job),) = subjects[0].jobs(subjects[0].default, 512)
    assert (job.matrix.rows, job.matrix.cols, job.tokens) == (4096, 128, 512 * 3 // 8)
