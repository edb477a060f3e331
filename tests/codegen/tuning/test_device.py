"""Real candidates in the child process, here and behind an RPC server on loopback."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.glue import render
from rowloom.codegen.library.records import store
from rowloom.codegen.library.records.record import Task, ThreadCounts
from rowloom.codegen.tuning.device import Device
from rowloom.codegen.tuning.jobs import AttentionJob, Heads, MatmulJob, Matrix
from rowloom.codegen.tuning.steps import ModelFile
from rowloom.codegen.tuning.subjects import GENERATION, PROMPT
from rowloom.codegen.tuning.trials import Trials
from rowloom.runtime import Kernels, Tensor
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.tiles.settings import SHAPE_CLASSES, AttentionTiles, MatmulTiles, TileSettings
from rowloom.schedules.tiles.space import attention_space, matmul_space
from tiny_models import write_model
from tuning_records import NATIVE, record

pytestmark = pytest.mark.usefixtures("home")
JOB = MatmulJob(Matrix("Q8_0_R8", 64, 256), 3, 2)
CODEGEN = [sys.executable, "-m", "rowloom.codegen"]
# Stand in for a candidate's `multiply`.
FAULTS = {"crash": "__builtin_trap();", "hang": 'for (;;) __asm__ volatile("");', "idle": ""}


@pytest.fixture
def device(tmp_path):
    with contextlib.closing(Device(None, tmp_path)) as device:
        yield device


def candidate(device, format="Q8_0_R8", schedule=None):
    contents = Contents(NATIVE, device.platform, [format], schedule or TileSettings(this_cpu().hardware))
    return device.link_all([contents])[0]


def faulty(device, folder, fault):
    (folder := folder / fault).mkdir()
    render("tuning", folder, max_threads=2, call_seconds=1)
    functions = f"PACKED(multiply) {{ {FAULTS[fault]} return 0; }} PACKED(fill) {{ return 0; }}"
    (folder / "fault.c").write_text(f'#include "packed.h"\n{functions}')
    return device._link(device.platform, folder, [folder / "fault.c"], [])


@pytest.mark.parametrize("format", ["Q6_0_R4", "Q4_K", "Q4_0_R8", "BF16_R16"])
def test_any_tiles_of_the_space_are_right(device, format):
    generator = random.Random(format)
    for _ in range(2):
        tiles, attention = (
            kind(**{name: generator.choice(values) for name, values in space.items()})
            for kind, space in (
                (MatmulTiles, matmul_space(NATIVE, FORMATS[format])),
                (AttentionTiles, attention_space(NATIVE)),
            )
        )
        schedule = TileSettings(
            matmul={(format, shape): tiles for shape in SHAPE_CLASSES},
            attention=attention if format == "Q4_K" else None,
        )
        library = candidate(device, format, schedule)
        jobs = [MatmulJob(Matrix(format, 208, 2304), tokens, 3) for tokens in (1, 2, 7, 19, 35, 150)]
        for job in [
            *jobs,
            AttentionJob(Heads(6, 2, 64), 300, 37, 3),
            AttentionJob(Heads(6, 2, 64), 300, 1, 3),
        ]:
            assert device.ask("is_right", library, job), (tiles, attention, job)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def server(tmp_path):
    port = free_port()
    command = ["-m", "tvm.exec.rpc_server", "--host", "127.0.0.1", "--port", port, "--port-end", port + 1]
    process = subprocess.Popen(
        [sys.executable, *map(str, command)], stderr=subprocess.PIPE, process_group=0, cwd=tmp_path
    )
    try:
        assert any(b"bind to" in line for line in process.stderr)
        yield f"127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.mark.parametrize("remote", [False, True])
def test_a_crash_a_hang_or_a_wrong_result_costs_one_candidate(remote, tmp_path, request):
    with contextlib.closing(
        Device(request.getfixturevalue("server") if remote else None, tmp_path)
    ) as device:
        assert device.cpu == this_cpu()
        good = candidate(device)
        assert device.ask("is_right", good, JOB)
        assert not device.ask("is_right", faulty(device, tmp_path, "idle"), JOB)
        for fault in ("crash", "hang"):
            with pytest.raises(ChildProcessError, match="crashed or hung"):
                device.ask("seconds", faulty(device, tmp_path, fault), JOB)
        assert device.ask("is_right", good, replace(JOB, tokens=40))


def until_a_record(command):
    """Start a tuner, and return it once it has saved something new."""
    before, process = store.stored_records(this_cpu()), subprocess.Popen(command, stderr=subprocess.PIPE)
    while store.stored_records(this_cpu()) == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process


def test_killed_and_simultaneous_tuners_leave_whole_records(server, home, tmp_path):
    command = [*CODEGEN, "tune", "-m", write_model(tmp_path / "model.gguf"), "--budget", "600"]
    first = until_a_record(command)
    second = subprocess.Popen(command, stderr=subprocess.PIPE)
    assert b"Waiting for another" in second.stderr.readline()
    second.send_signal(signal.SIGINT)
    first.kill()
    assert (first.wait(), second.wait()) == (-signal.SIGKILL, 130)
    kept = store.stored_records(this_cpu())

    remote = until_a_record([*command, "--rpc", server, "-t", str(kept[0].threads)])
    remote.send_signal(signal.SIGINT)
    assert remote.wait() == 130 and b"Traceback" not in remote.stderr.read()
    stored = store.stored_records(this_cpu())
    assert len(stored) == len(list(home.glob("data/tuning/*/*"))) and {r.task for r in stored} >= {
        kept[0].task
    }


def test_a_short_budget_ends_with_a_record_and_says_what_is_left(tmp_path):
    command = [*CODEGEN, "tune", "-m", write_model(tmp_path / "model.gguf"), "--budget", "5"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"matmul F32_W{NATIVE.memory_rows} short" in done.stdout and "left to search" in done.stderr


def test_whole_steps_run_on_a_candidates_layout_and_threads(device, tmp_path):
    model = ModelFile(write_model(tmp_path / "model.gguf"), ("F32",), 1, 1)
    trials = Trials(device, NATIVE, 2)
    layout = replace(trials.untuned(Task("matmul", "F32", "short")), settings={"layout": "F32"})
    threads = replace(trials.untuned(Task("threads", "F32", "128")), settings={"generation": 1})
    for steps in (PROMPT, GENERATION):
        timer = trials.step_timer(model, [layout, threads], steps)
        assert timer() > 0
    setup = timer.args[1]
    assert (
        Kernels.load(setup.kernels).fastest_layout(Tensor(np.zeros(4096, np.uint8), "F32", 32, 32)).name
        == "F32"
    )
    assert setup.threads == ThreadCounts(prompt=2, generation=1) and not store.stored_records(this_cpu())


def test_the_chart_is_drawn(codegen, tmp_path):
    speeds = dict.fromkeys(("prompt", "generation"), {"before": 10, "after": 12})
    (tmp_path / "in.json").write_text(json.dumps(record(speeds=speeds)))
    codegen("tune", "--import", tmp_path / "in.json", "--plot", tmp_path / "chart.svg")
    assert "matmul Q8_0_R8 short" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formats", "Q9"], "unknown format"),
        (["--formats", "I32"], "no kernels"),
        (["--formats", "Q8_0", "-m", "x"], "not both"),
        (["--target", "neon" if NATIVE.architecture == "x86_64" else "avx2"], "--rpc"),
        (["--target", "generic,native"], "one target"),
        (["--rpc", "nowhere"], "HOST:PORT"),
        (["--rpc", "127.0.0.1:{port}"], "no RPC server"),
        (["--import", "absent.json"], "absent.json"),
        (["--export", "absent.json"], "no tuning records"),
    ],
)
def test_bad_requests(codegen, options, message):
    (line,) = codegen("tune", *(part.format(port=free_port()) for part in options), status=1).splitlines()
    assert message in line
