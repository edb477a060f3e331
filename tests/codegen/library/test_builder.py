"""What a build holds, and how other programs use it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from remote_library import compile_program, emulator
from rowloom.codegen import build
from rowloom.codegen.library.cpu import Cpu
from rowloom.codegen.library.machine import host_platform
from rowloom.codegen.system.home import cache_dir
from rowloom.schedules.targets import TARGETS
from tiny_models import write_talking_model

EXAMPLES = Path(__file__).parents[3] / "examples"
ANSWER = "row 1 gives 16 and -32, row 63 gives 1008 and -2016\n"
PLATFORMS = {"linux-x86_64": "avx2,generic", "linux-arm64": "neon", "macos-arm64": "neon"}
on_x86 = pytest.mark.skipif(host_platform().name != "linux-x86_64", reason="needs x86-64 Linux")


def run(*command, status=0, **variables):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return re.sub(r"qemu-\S+ warning.*\n", "", done.stderr) if status else done.stdout


def symbols(path, *options):
    tool = (
        "llvm-nm" if "macos" in json.loads(path.with_name("manifest.json").read_bytes())["platform"] else "nm"
    )
    return {line.split()[-1] for line in run(tool, *options, path).splitlines() if " " in line}


def cross_build(platform):
    """The same on any machine."""
    adapters = ["llama.cpp", "ik_llama.cpp"] if "linux" in platform else []
    return build(PLATFORMS[platform], "Q8_0", platform=platform, static=True, adapters=adapters, tuning=False)


@pytest.fixture
def moved(tmp_path):
    """A native build, away from where it was written."""
    return build("native", "Q8_0", tmp_path / "out", static=True).rename(tmp_path / "moved")


def test_the_example_with_pkg_config(moved, kernels, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "rowloom", PKG_CONFIG_PATH=moved).split()
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run(
        "cc",
        *strict,
        EXAMPLES / "matmul.c",
        *flags,
        "-pthread",
        f"-Wl,-rpath,{moved}",
        "-o",
        tmp_path / "matmul",
    )
    assert run(tmp_path / "matmul") == f"{kernels.target}: {ANSWER}"


@pytest.mark.parametrize("library", ["rowloom::rowloom", "rowloom::static"])
def test_the_example_with_cmake(moved, tmp_path, library):
    project = shutil.copytree(EXAMPLES, tmp_path / "project") / "CMakeLists.txt"
    project.write_text(project.read_text().replace("rowloom::rowloom", library))
    run("cmake", "-S", project.parent, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={moved}")
    run("cmake", "--build", tmp_path / "build")
    if library == "rowloom::static":
        shutil.rmtree(moved)
    assert run(tmp_path / "build" / "matmul").endswith(ANSWER)


def test_cxx_links_the_archive_beside_names_of_its_own(moved, kernels, tmp_path):
    (tmp_path / "main.cpp").write_text(
        '#include <cstdio>\n#include "rowloom.h"\n'
        'extern "C" { int kernels; void softmax() {} }\n'
        'int main() { float x = 3; rowloom_softmax(&x, &x, 1); std::printf("%s %g", rowloom_target(), x); }\n'
    )
    strict = ["-std=c++11", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("c++", *strict, f"-I{moved}", tmp_path / "main.cpp", moved / "librowloom.a", "-o", tmp_path / "main")
    assert run(tmp_path / "main") == f"{kernels.target} 1"


@pytest.mark.parametrize("platform", ["linux-x86_64", "linux-arm64"])
def test_linux_libraries_need_only_an_old_libc(platform):
    folder = cross_build(platform)
    library = folder / "librowloom.so"
    assert re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library)) == ["libc.so.6"]
    needed = {name.split("@")[0] for name in symbols(library, "-D", "--undefined-only")}
    assert needed <= {
        "bcmp",
        "memcpy",
        "memmove",
        "memset",
        "strcmp",
        "sched_yield",
        "getauxval",
    }  # no malloc, no threads
    for path in folder.glob("*.so"):
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", run("readelf", "-V", path)))) <= 17


@pytest.mark.parametrize("platform", PLATFORMS)
def test_only_the_interface_is_exported(platform):
    folder = cross_build(platform)
    declared = set(re.findall(r"(rowloom_\w+)\(", (folder / "rowloom.h").read_text()))
    shared = [folder / "librowloom.so", "-D"] if "linux" in platform else [folder / "librowloom.dylib", "-g"]
    for listing in (shared, [folder / "librowloom.a", "-g"]):
        names = {name.removeprefix("_") for name in symbols(*listing, "--defined-only")}
        assert declared <= names
        assert {name for name in names if not name.startswith("rowloom_")} <= {
            "_mh_dylib_header",
            "__dso_handle",
        }


@pytest.mark.parametrize("platform", PLATFORMS)
def test_no_file_names_a_folder_of_this_machine(platform):
    places = [str(place).encode() for place in (cache_dir(), EXAMPLES.parent, sys.prefix + "/", "/tmp/")]
    for path in cross_build(platform).iterdir():
        assert not [place for place in places if place in path.read_bytes()], path.name


@pytest.mark.parametrize("platform", ["linux-x86_64", "macos-arm64"])
def test_another_cache_and_cpu_give_the_same_bytes(platform, tmp_path, monkeypatch):
    first, units = cross_build(platform), cache_dir() / "units"
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path))
    other = Cpu("another", TARGETS["avx2"].features, (16 << 10, 128 << 10, 0))
    for module in ("library.machine", "library.records.store"):
        monkeypatch.setattr(f"rowloom.codegen.{module}.this_cpu", lambda: other)
    if platform == "macos-arm64":  # generating the kernels again once is enough
        cache_dir().mkdir()
        (cache_dir() / "units").symlink_to(units)
    second = cross_build(platform)
    assert second.is_relative_to(tmp_path)
    assert [p.name for p in first.iterdir() if p.read_bytes() != (second / p.name).read_bytes()] == []


def test_the_example_on_arm(tmp_path):
    folder = cross_build("linux-arm64")
    program = compile_program(
        EXAMPLES / "matmul.c", "neon", tmp_path, f"-I{folder}", folder / "librowloom.so"
    )
    library_path = ["-E", f"LD_LIBRARY_PATH={folder}"]
    assert run(*emulator("aarch64", "neoverse-n1"), *library_path, program) == f"neon: {ANSWER}"
    assert (
        run(*emulator("aarch64", "cortex-a53"), *library_path, program, status=1)
        == "this CPU lacks dotprod\n"
    )


@on_x86
def test_the_best_target_that_the_cpu_runs_is_chosen(kernels, tmp_path):
    folder = build("avx2,native", "Q8_0", static=True)
    program = compile_program(EXAMPLES / "matmul.c", "avx2", tmp_path, f"-I{folder}", folder / "librowloom.a")
    assert run(program) == f"{kernels.target}: {ANSWER}"
    assert run(*emulator("x86_64", "Haswell"), program) == f"avx2: {ANSWER}"
    for cpu in ("Nehalem", "Haswell,-xsave"):
        assert run(*emulator("x86_64", cpu), program, status=1) == "this CPU lacks avx2\n"


@on_x86
def test_calls_on_a_cpu_without_the_target_return_an_error(tmp_path):
    (tmp_path / "calls.c").write_text(
        '#include "rowloom.h"\n'
        "float x[32], y[32]; rowloom_weights w = {8, x, 1, 32};\n"
        "int main(void) { return rowloom_exp(x, y, 32) != ROWLOOM_ERROR_CPU || rowloom_type(8) ||\n"
        "  rowloom_dequantize(&w, y, 0, 0, 1) != ROWLOOM_ERROR_CPU || rowloom_scratch_size(8, 32, 1) ||\n"
        "  rowloom_matmul(&w, x, 0, 1, y, 0, y, 0, 0, 1) != ROWLOOM_ERROR_CPU; }\n"
    )
    folder = build("avx2", "Q8_0", static=True)
    program = compile_program(tmp_path / "calls.c", "avx2", tmp_path, f"-I{folder}", folder / "librowloom.a")
    assert run(*emulator("x86_64", "Nehalem"), program) == ""


@on_x86
@pytest.mark.parametrize(
    "target, reason", [("avx2", "needs avx2, which this CPU"), ("neon", "is for linux-arm64")]
)
def test_a_library_for_another_cpu_is_one_line(target, reason):
    qemu = emulator("x86_64", "Nehalem") if target == "avx2" else []
    script = "import sys, rowloom.runtime as r\ntry: r.Kernels.load(sys.argv[1])\n"
    script += "except r.RowloomError as error: sys.exit(error)"
    command = [*qemu, sys.executable, "-c", script, build(target, "F32")]
    # NumPy's BLAS obeys this variable even on a CPU that cannot.
    (line,) = run(*command, status=1, OPENBLAS_CORETYPE="Nehalem").splitlines()
    assert reason in line and "--target native" in line


def test_running_a_target_that_the_cpu_lacks_is_refused_before_any_build(codegen, tmp_path):
    model = write_talking_model(tmp_path / "model.gguf")
    (line,) = codegen("run", "-m", model, "-p", "a", "--target", "neon", status=1).splitlines()
    assert "needs dotprod" in line and "--target native" in line


@pytest.mark.parametrize(
    "options, message",
    [
        (["--adapter", "ollama"], "unknown adapter 'ollama'; choose from llama.cpp, ik_llama.cpp"),
        (
            ["--adapter", "llama.cpp", "--target", "neon", "--platform", "macos-arm64"],
            "no adapters for macos",
        ),
        (["--target", "avx2,neon"], "both x86 and Arm"),
        (["--target", "avx2", "--platform", "linux-arm64"], "linux-arm64 cannot run avx2"),
        (["--platform", "windows"], "unknown platform"),
        (["--out", __file__], "File exists"),
    ],
)
def test_bad_requests(codegen, options, message):
    assert message in codegen("build", *options, status=1)
