"""The install of the runtime alone. Here the compiler's packages are only hidden; CI installs it for real."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from rowloom.codegen import build
from rowloom.codegen.library.toolchain import COMPILER_MODULES
from rowloom.codegen.loading import load_model
from rowloom.runtime import RowloomError
from tiny_models import write_talking_model

ROOT = Path(__file__).parents[2]
PROGRAM = f"""
import sys
sys.modules.update(dict.fromkeys({COMPILER_MODULES}))
from rowloom.codegen.__main__ import main
main()
"""


def without_compiler(*arguments, status=0, input=""):
    command = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def model(tmp_path):
    return write_talking_model(tmp_path / "model.gguf")


def test_it_has_every_dependency_but_the_compilers():
    full, runtime = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "runtime")
    )
    compiler = ("apache-tvm", "cloudpickle", "ziglang")
    assert runtime["dependencies"] == [each for each in full["dependencies"] if not each.startswith(compiler)]
    assert (runtime["version"], runtime["scripts"]) == (full["version"] + "+runtime", full["scripts"])


def test_run_and_chat_from_a_built_folder(model, codegen, tmp_path, monkeypatch):
    flags = ["-m", model, "--temp", 0, "-n", 8, "--kernels", build("native", "F32", tmp_path / "kernels")]
    answer = codegen("run", *flags, "-p", "Hello")
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "empty"))
    assert answer.strip() and without_compiler("run", *flags, "-p", "Hello") == answer
    assert answer.strip() in without_compiler("chat", *flags, input="Hello\n")


def test_a_warm_cache_serves(model):
    subprocess.run([sys.executable, "-m", "rowloom.codegen", "build", "-m", model], check=True)
    assert without_compiler("run", "-m", model, "-p", "Hello", "-n", 8, "--temp", 0).strip()


def test_commands_that_need_the_compiler_say_so(model, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "empty"))
    assert "build" in without_compiler("--help")
    for command in (["build"], ["tune"], ["run", "-m", model, "-p", "Hello"]):
        (line,) = without_compiler(*command, status=1).splitlines()
        assert "needs the kernel compiler" in line


def test_a_folder_that_does_not_suit_is_refused(model):
    with pytest.raises(RowloomError, match="no F32 kernels"):
        load_model(model, kernels=build("native", "Q8_0"))
    with pytest.raises(RowloomError, match="not both"):
        load_model(model, target="generic", kernels=build("native", "F32"))
