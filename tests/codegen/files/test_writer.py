import os
import resource
import shutil
import signal
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tiny_gguf
from rowloom.codegen.files import stream
from rowloom.codegen.files.metadata import stored_metadata
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile

ONES = TensorStream.of_floats("ones", np.ones((1024, 64)))


@pytest.fixture
def old(tmp_path, monkeypatch):
    """An output that exists, and that the test must leave as it is, alone in its folder."""
    monkeypatch.setattr(stream, "CHUNK_WEIGHTS", 1)
    path = tmp_path / "out.gguf"
    path.write_text("precious")
    yield path
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


@pytest.mark.parametrize("alignment", [8, 32, 128, 4096])
def test_copies_a_file_byte_for_byte(tmp_path, monkeypatch, alignment):
    monkeypatch.setattr(stream, "CHUNK_WEIGHTS", 1)
    rng = np.random.default_rng(0)
    metadata = {"general.alignment": alignment, "text": "ü", "bytes": [b"\xff", b""], "none": []}
    for name in tiny_gguf.TYPE_IDS:
        metadata |= {
            name: np.dtype(name).type(1),
            f"{name}s": np.arange(2).astype(name),
            f"no {name}": np.zeros(0, name),
        }
    tensors = {
        "vector": rng.random(3, np.float32),
        "experts": rng.random((3, 37, 5)).astype(np.float16),
        "with row headers": (344, (256, 36), rng.bytes(36 * 140)),
    }
    source = tiny_gguf.write_gguf(tmp_path / "in.gguf", metadata, tensors)
    with GgufFile.open(source) as file:
        streams = [TensorStream.of_stored(tensor) for tensor in file.tensors.values()]
        write_gguf(tmp_path / "out.gguf", stored_metadata(file), streams, threads=3)
    assert (tmp_path / "out.gguf").read_bytes() == source.read_bytes()


def test_replaces_a_file_only_by_force(tmp_path):
    write_gguf(out := tmp_path / "out.gguf", {}, [])
    with pytest.raises(RowloomError, match="exists.*--force"):
        write_gguf(out, {}, [ONES])
    write_gguf(out, {}, [ONES], force=True)
    assert list(GgufFile.open(out).tensors) == ["ones"]


def test_keeps_a_file_that_appears_meanwhile(old):
    def read(rows):
        old.write_text("precious")
        return ONES.read(rows)

    old.unlink()
    with pytest.raises(RowloomError, match="exists"):
        write_gguf(old, {}, [replace(ONES, read=read)], threads=1)


def test_refuses_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, cause in ((tmp_path / "pipe", "regular"), (tmp_path, "regular"), (tmp_path / "a/b", "folder")):
        with pytest.raises(RowloomError, match=cause):
            write_gguf(path, {}, [ONES], force=True)


def test_ctrl_c_loses_nothing(old):
    def read(rows):
        if rows.start == 16:
            os.kill(os.getpid(), signal.SIGINT)
        return nullcontext(np.zeros(len(rows) * ONES.row_bytes, np.uint8))

    with pytest.raises(KeyboardInterrupt):
        write_gguf(old, {}, [replace(ONES, shape=(64, 1 << 20), read=read)], force=True, threads=2)


def test_a_disk_without_room_is_refused_at_once(old, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=100_000))
    with pytest.raises(RowloomError, match="needs 0.3 MB .* 0.1 MB free"):
        write_gguf(old, {}, [ONES], force=True)


def test_a_write_that_fails_midway_loses_nothing(old):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def read(rows):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        return ONES.read(rows)

    try:
        with pytest.raises(RowloomError, match="cannot write .*out.gguf"):
            write_gguf(old, {}, [replace(ONES, read=read)], force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
