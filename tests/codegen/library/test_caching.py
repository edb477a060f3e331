"""Builds on a damaged cache, builds over earlier builds, and what the keys cover."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from rowloom.codegen import build
from rowloom.codegen.files.quantizer_library import load_quantizers
from rowloom.codegen.library.imports import imported_code
from rowloom.codegen.library.linking import compile_c
from rowloom.codegen.library.machine import host_platform
from rowloom.codegen.system import cache
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime.native.version import PACKAGE


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_cache_with_an_entry_of_every_kind_cut_repairs_itself(tmp_path, monkeypatch):
    used, use, usual = set(), cache.use, cache_dir()
    monkeypatch.setattr(cache, "use", lambda entry, needs=None: used.add(entry) or use(entry, needs))

    def make(out):
        return contents(build("native", "F32", out)), load_quantizers([("F32", "Q8_0", False)], "native")

    # A copy of just the entries that these need, found by linking them again in a cache of links.
    whole, _ = make(tmp_path / "first")
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "links"))
    cache_dir().mkdir(parents=True)
    for kind in ("units", "glue", "zig"):
        (cache_dir() / kind).symlink_to(usual / kind)
    used.clear()
    make(tmp_path / "second")
    links = cache_dir()
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "damaged"))
    for entry in (*used, links / "zig"):
        shutil.copytree(entry, cache_dir() / entry.relative_to(links))

    unit = min(cache_dir().glob("units/*/unit.o"), key=lambda path: path.stat().st_size).with_suffix(".json")
    patterns = ("builds/*/lib*", "libraries/*/lib*", "glue/thread_pool-*/glue.o", "zig/o/*/lib*")
    for path in (unit, *(path for pattern in patterns for path in cache_dir().glob(pattern))):
        os.truncate(path, path.stat().st_size // 2)
    assert make(tmp_path / "third")[0] == whole
    assert all(use(entry) for entry in cache_dir().glob("*/*") if (entry / cache.CHECKSUMS).exists())


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_out_holds_nothing_of_an_earlier_build_and_all_of_the_users(lists_its_files, tmp_path):
    out = tmp_path / "out"
    (out / "kernels").mkdir(parents=True)
    earlier = ["librowloom.a", "librowloom-llama.so", "kernels/decode_Q4_0_neon_i8mm.s"]
    own = ["notes.txt", "librowloom-mine.so", "kernels/mine.s"]
    for name in (*earlier, *own, "../outside"):
        (out / name).write_bytes(b"old")
    files = {"files": [*earlier, "../outside"]} if lists_its_files else {}
    (out / "manifest.json").write_text(json.dumps({"targets": {"neon-i8mm": {}}, **files}))
    wanted = contents(build("native", "F32", tmp_path / "fresh")) | dict.fromkeys(own, b"old")
    assert contents(build("native", "F32", out)) == wanted and (tmp_path / "outside").exists()
    assert sorted(json.loads(wanted["manifest.json"])["files"]) == sorted(
        wanted.keys() - {*own, "manifest.json"}
    )


def test_an_object_is_keyed_by_the_headers_that_it_reaches(tmp_path):
    def compiled(**headers):
        for name, text in headers.items():
            (tmp_path / f"{name}.h").write_text(text)
        return compile_c(host_platform(), [tmp_path / "main.c"])

    (tmp_path / "main.c").write_text('#include "outer.h"\nint value = VALUE;\n')
    first = compiled(outer='#include "inner.h"\n', inner="#define VALUE 1\n", unused="")
    assert compiled(unused="int other;\n") == first != compiled(inner="#define VALUE 2\n")


def test_the_key_covers_every_module_that_python_imports():
    module = "rowloom.schedules.quantizers.kernel"
    script = f"import sys; sys.modules['torch'] = None; import {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in imported if name.startswith("rowloom.")} <= imported_code([module]).keys()


KEYS = """
from rowloom.codegen.library.machine import PLATFORMS
from rowloom.codegen.library.units import Unit
for target, function in ("avx2", "quantizers.kernel:quantizer"), ("neon", "decode.repack:repack_kernel"):
    print(Unit(target, PLATFORMS["linux-x86_64"], function).key)
"""


def test_an_edit_changes_the_keys_of_the_units_that_run_it(tmp_path):
    def keys():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", KEYS], env=environment).split()

    copy = shutil.copytree(PACKAGE, tmp_path / "rowloom")
    (copy / "__init__.py").touch()  # so that it hides the installed package
    before = keys()
    for name, text, changed in [
        ("quantizers/__init__.py", "LIMIT = 1", [True, False]),
        ("targets/neon.py", "LIMIT = 1", [False, True]),
        ("tir/lowering.py", "# a comment", [False, False]),
    ]:
        with open(copy / "schedules" / name, "a") as file:
            file.write(text)
        after = keys()
        assert [old != new for old, new in zip(before, after, strict=True)] == changed
        before = after
