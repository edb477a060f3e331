"""`codegen exec`, and building an adapter for a model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hosted import adapter_line, quantised, write_quantised_model
from outside import outside
from rowloom.codegen.cli.commands.exec import preloading
from tiny_gguf import write_gguf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the adapters are for Linux")
WAYS = pytest.mark.parametrize("options", [[], ["--require"]])


@pytest.fixture
def model(tmp_path):
    return write_quantised_model(tmp_path / "model.gguf")


def command(model, options, *words):
    return list(
        map(str, [sys.executable, "-m", "rowloom.codegen", "exec", "-m", model, *options, "--", *words])
    )


def execute(model, options, *words):
    return subprocess.run(command(model, options, *words), capture_output=True, text=True)


def bench(model):
    return [outside("LLAMA_CPP_BIN", "llama-bench"), "-m", model, "-p", 4, "-n", 0, "-r", 1, "-t", 1]


@WAYS
def test_a_host_behind_a_script_runs_on_the_kernels(model, options):
    done = execute(model, options, "sh", "-c", '"$@"; echo "$0"', "-two words", *bench(model))
    assert done.returncode == 0 and done.stdout.endswith("-two words\n")
    assert "took 15 matrices (q8_0)" in adapter_line(done.stderr)


@WAYS
@pytest.mark.parametrize("script, status", [("exit 7", 7), ("kill -PIPE $$", -signal.SIGPIPE)])
def test_the_status_is_the_commands(model, options, script, status):
    assert execute(model, options, "sh", "-c", script).returncode == status


@WAYS
def test_signals_reach_the_command(model, options):
    script = 'trap "exit 9" TERM; echo ready; while :; do sleep 0.05; done'
    with subprocess.Popen(command(model, options, "sh", "-c", script), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert process.wait() == 9


def test_a_built_folder_is_used_as_it_is(adapters, native_build, model, codegen):
    done = execute(model, ["--kernels", adapters], "printenv", "LD_PRELOAD")
    assert done.stdout == f"{adapters}/librowloom-ik.so:{adapters}/librowloom-llama.so\n"
    assert "has no adapter" in codegen("exec", "--kernels", native_build, "--", "true", status=1)


def test_require_fails_if_no_model_ran(model):
    done = execute(model, ["--require"], "true")
    assert done.returncode == 1 and "true ran no model on the kernels" in done.stderr


def test_require_stops_a_host_whose_model_has_other_types(model, tmp_path):
    done = execute(model, ["--require"], *bench(write_quantised_model(tmp_path / "4.gguf", format="Q4_0")))
    assert done.returncode == 1 and "pp4" not in done.stdout
    assert "no kernels for q4_0; stopping" in adapter_line(done.stderr)


def test_a_missing_program_is_named(codegen):
    assert "no-such-host: no such program" in codegen("exec", "--", "no-such-host", status=1)


def test_a_folder_with_a_space_and_earlier_preloads(adapter, tmp_path, monkeypatch):
    (tmp_path / "my cache").symlink_to(adapter.parent)
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    environment = preloading([tmp_path / "my cache" / adapter.name])
    mapped = subprocess.check_output(["cat", "/proc/self/maps"], env=environment, text=True)
    assert os.path.realpath(adapter) in mapped and "/libm" in mapped


def test_a_build_passes_over_types_without_kernels(codegen, tmp_path):
    tensors = {"a": quantised(np.ones((4, 32), "f"), "Q8_0"), "b": (26, (4,), bytes(16))}
    folder = codegen(
        "build", "--adapter", "llama.cpp,ik_llama.cpp", "-m", write_gguf(tmp_path / "m", {}, tensors)
    )
    assert {"F32", "Q8_0"} <= set(json.loads(Path(folder.strip(), "manifest.json").read_text())["formats"])


def test_a_type_that_is_newer_than_rowloom_is_left_to_the_host_with_a_warning(tmp_path):
    done = execute(write_gguf(tmp_path / "new.gguf", {}, {"a": (77, (32,), bytes(32))}), [], "true")
    assert done.returncode == 0 and "warning: the model has tensors of unknown type 77" in done.stderr


@pytest.mark.parametrize(
    "host, tensor, message",
    [
        (
            "llama.cpp",
            (233, (32, 4), bytes(104)),
            "cannot read its Q6_0_R4 tensors; run it with ik_llama.cpp",
        ),
        ("ik_llama.cpp", (40, (64, 1), bytes(36)), "cannot read its NVFP4 tensors; run it with llama.cpp"),
    ],
)
def test_a_file_that_the_host_cannot_read_is_refused(codegen, tmp_path, host, tensor, message):
    model = write_gguf(tmp_path / "model.gguf", {}, {"a": tensor})
    assert message in codegen("build", "--adapter", host, "-m", model, status=1)
