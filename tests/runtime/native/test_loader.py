"""Only the library that a manifest describes is ever run."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from rowloom.codegen import build
from rowloom.runtime import Kernels, RowloomError, Tensor
from rowloom.runtime.native import version
from rowloom.runtime.native.loader import checksum


@pytest.fixture
def folder(tmp_path):
    return build("native", "F32", tmp_path / "kernels")


def change_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_a_rebuilt_folder_gives_its_new_library_and_the_old_one_goes_on(folder):
    old = Kernels.load(folder)
    new = Kernels.load(build("native", "Q8_0", folder))
    block = np.float16(0.5).tobytes() + bytes([4] * 32)
    assert new.dequantize(Tensor(block, "Q8_0", 1, 32)).tolist() == [[2] * 32]
    ones = np.ones(32, np.float32)
    assert old.matmul(Tensor(ones.tobytes(), "F32", 1, 32), ones).tolist() == [32]


def test_a_folder_that_is_no_build(folder, tmp_path):
    with pytest.raises(RowloomError, match="no readable manifest"):
        Kernels.load(tmp_path)
    shutil.copy(folder / "manifest.json", tmp_path)
    with pytest.raises(RowloomError, match="is missing"):
        Kernels.load(tmp_path)


@pytest.mark.parametrize("generator", [None, "0" * 32])
def test_another_versions_build_is_refused(folder, generator):
    change_manifest(folder, generator=generator)
    with pytest.raises(RowloomError, match="another version"):
        Kernels.load(folder)


@pytest.mark.parametrize("name", ["runtime/native/abi.py", "templates/api/api.h.j2", "schedules/new.py"])
def test_either_side_of_a_private_interface_changes_the_version(name, tmp_path, monkeypatch):
    copy = shutil.copytree(version.PACKAGE, tmp_path / "rowloom")
    monkeypatch.setattr(version, "PACKAGE", copy)
    assert version.source_digest(*version.LIBRARY_SOURCES) == version.generator_version()
    with open(copy / name, "a") as file:
        file.write("\n")
    assert version.source_digest(*version.LIBRARY_SOURCES) != version.generator_version()


def test_a_cut_or_exchanged_library_is_refused(folder):
    (library,) = folder.glob("librowloom.*")
    for content in (library.read_bytes()[:20_000], (build("native", "Q8_0") / library.name).read_bytes()):
        library.write_bytes(content)
        with pytest.raises(RowloomError, match="is damaged, or is not the library"):
            Kernels.load(folder)


def test_the_dynamic_loaders_reason_is_given(folder):
    (library,) = folder.glob("librowloom.*")
    library.write_bytes(b"text, and no library" * 100)
    change_manifest(folder, checksum=checksum(library))
    with pytest.raises(RowloomError, match="cannot load .*(invalid ELF header|mach-o)"):
        Kernels.load(folder)


COPY_OVER = """
import os, shutil, sys
from rowloom.runtime import Kernels, RowloomError
Kernels.load(sys.argv[1])
shutil.copytree(sys.argv[2], sys.argv[1], dirs_exist_ok=True)
try:
    Kernels.load(sys.argv[1])
except RowloomError as error:
    print(error, flush=True)
os._exit(0)  # the library that is mapped is spoiled, and so is its clean-up
"""


def test_a_library_that_was_copied_over_a_loaded_one_is_refused(folder):
    said = subprocess.check_output(
        [sys.executable, "-c", COPY_OVER, folder, build("native", "Q8_0")], text=True
    )
    assert "was overwritten while this process had it loaded" in said
