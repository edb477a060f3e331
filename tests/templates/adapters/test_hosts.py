"""Joining a host: probing its layouts, declining it, and sharing a process."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hosted import adapter_line, cpu_library, run, write_quantised_model
from outside import outside
from remote_library import emulator
from rowloom.codegen import build

HERE = Path(__file__).parent
GRAPHS = [sys.executable, HERE / "ggml_graphs.py"]
LIST_FUNCTION = "_Z39ggml_backend_cpu_get_extra_buffer_typesv"


def compiled(path, source, *options):
    path.with_suffix(".c").write_text(source)
    run(["cc", "-w", "-fPIC", path.with_suffix(".c"), "-o", path, *options])
    return path


def changed_host(folder, function):
    """The real host behind a library in which one public function does nothing."""
    source = f"""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        void *{LIST_FUNCTION}(void) {{ return ((void *(*)(void))dlsym(RTLD_NEXT, __func__))(); }}
        long {function}(void) {{ return 0; }}
    """
    linking = ["-shared", "-Wl,--no-as-needed", cpu_library(), f"-Wl,-rpath,{cpu_library().parent}"]
    return compiled(folder / "host.so", source, *linking)


def test_preloaded_into_a_program_that_loads_ggml_later(adapter):
    output = run([*GRAPHS, cpu_library()], LD_PRELOAD=adapter)
    assert "took 1 matrices" in output and "plain buffer taken: True" in output


def test_loaded_after_the_host(adapter):
    assert "took 1 matrices" in run([*GRAPHS, cpu_library(), adapter])


@pytest.mark.parametrize(
    "function, reason",
    [
        ("ggml_set_name", "its tensors have an unknown layout"),
        ("ggml_backend_buft_get_device", "its buffer types have an unknown layout"),
        ("ggml_backend_buffer_clear", "its buffers have an unknown layout"),
        ("ggml_backend_dev_supports_op", "it calls its extra buffer types in an unknown way"),
    ],
)
def test_a_host_that_cannot_be_served_runs_as_it_would_alone(adapter, tmp_path, function, reason):
    output = run([*GRAPHS, changed_host(tmp_path, function), adapter])
    assert adapter_line(output) == f"rowloom: took nothing, as this ggml cannot be served: {reason}"
    assert "plain buffer taken: False" in output


@pytest.mark.parametrize("preloaded", [True, False])
def test_two_builds_in_one_process(adapter, tmp_path, preloaded):
    both = [adapter, shutil.copy(adapter, tmp_path / "second.so")]
    command = ["timeout", 300, *GRAPHS, cpu_library()]
    output = run(command, LD_PRELOAD=":".join(map(str, both))) if preloaded else run([*command, *both])
    assert "took 1 matrices" in output and "took nothing" not in output


def test_behind_another_library_that_stands_in_for_the_same_function(adapter, tmp_path):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        void *ggml_backend_reg_get_proc_address(void *registry, char *name) {
            void *volatile found = ((void *(*)())dlsym(RTLD_NEXT, __func__))(registry, name);
            return found;
        }
    """
    tracer, model = (
        compiled(tmp_path / "tracer.so", source, "-shared"),
        write_quantised_model(tmp_path / "m.gguf"),
    )
    command = [outside("LLAMA_CPP_BIN", "llama-bench"), "-m", model, "-p", 4, "-n", 0, "-r", 1, "-t", 1]
    assert "took 15 matrices" in run(command, LD_PRELOAD=f"{tracer}:{adapter}")


def test_other_threads_and_forked_children_share_a_weight(adapter):
    assert "took" in run([sys.executable, HERE / "ggml_threads.py", cpu_library()], LD_PRELOAD=adapter)


def test_runs_of_nodes_are_fused_only_where_that_is_safe(adapter):
    assert "took" in run([sys.executable, HERE / "ggml_fusion.py", cpu_library()], LD_PRELOAD=adapter)


def test_elementwise_operations(adapter):
    assert run([sys.executable, HERE / "ggml_elementwise.py", cpu_library()], LD_PRELOAD=adapter) == ""


@pytest.mark.parametrize("required", [False, True])
def test_a_statically_linked_host_is_told_so(adapter, tmp_path, required):
    program = compiled(tmp_path / "static", 'int main(void) { puts("cplan->n_threads > 0"); }')
    environment = {"LD_PRELOAD": adapter, "ROWLOOM_REQUIRE": str(int(required))}
    done = subprocess.run([program], env=environment, capture_output=True, text=True)
    assert "took nothing, as ggml is linked into this program" in adapter_line(done.stderr)
    assert (done.returncode, bool(done.stdout)) == ((1, False) if required else (0, True))


def test_a_cpu_without_the_target_is_told_so(tmp_path):
    qemu = emulator("x86_64", "Nehalem")
    adapter = build("avx2", "F32", adapters="llama.cpp") / "librowloom-llama.so"
    host = compiled(tmp_path / "host.so", f"void {LIST_FUNCTION}(void) {{}}", "-shared")
    line = adapter_line(run([*qemu, "-E", f"LD_PRELOAD={adapter}:{host}", "/bin/true"]))
    assert "took nothing, as this CPU lacks avx2" in line


def test_other_programs_do_not_notice_the_adapters(adapters):
    both = f"{adapters}/librowloom-llama.so:{adapters}/librowloom-ik.so"
    assert run(["echo", "hello"], LD_PRELOAD=both, ROWLOOM_REQUIRE=1) == "hello\n"
