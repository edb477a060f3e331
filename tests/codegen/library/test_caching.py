"""Builds on a damaged cache, builds over earlier builds, and what the keys cover."""

import json
import os
import shutil
import subprocess
import sys

from rowloom.codegen import build
from rowloom.codegen.library.imports import imported_code
from rowloom.codegen.library.linking import compile_c
from rowloom.codegen.library.machine import host_platform
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime.native.version import PACKAGE


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_cache_with_every_file_cut_repairs_itself(tmp_path, monkeypatch):
    def make(out):
        """In a process of its own, since a library must not be cut while it is loaded."""
        script = "import sys, rowloom.codegen as c, rowloom.codegen.files.quantizer_library as q\n"
        script += (
            "c.build('generic', 'Q8_K', sys.argv[1]); q.load_quantizers([('F32', 'Q8_0', False)], 'generic')"
        )
        subprocess.run([sys.executable, "-c", script, out], check=True)
        return contents(out)

    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path))
    whole = make(tmp_path / "first")
    for path in cache_dir().rglob("*"):
        if path.is_file() and path.suffix and path.parent.name != "h":  # the lists of checksums stay
            os.truncate(path, path.stat().st_size // 2)
    assert make(tmp_path / "second") == whole


def test_out_holds_nothing_of_an_earlier_build_and_all_of_the_users(tmp_path):
    own = {"notes.txt": b"1", "librowloom-mine.so": b"2", "kernels/mine.s": b"3"}
    wanted = contents(build("native", "F32", tmp_path / "fresh")) | own
    for listed in (True, False):
        out = build("native", "F32", tmp_path / "out", static=True, emit=True)
        for name, content in own.items():
            (out / name).write_bytes(content)
        if not listed:
            manifest = json.loads((out / "manifest.json").read_bytes())
            del manifest["files"]
            (out / "manifest.json").write_text(json.dumps(manifest))
        assert contents(build("native", "F32", out)) == wanted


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
