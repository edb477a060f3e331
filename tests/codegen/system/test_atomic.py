import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rowloom.codegen.system.atomic import write_whole
from rowloom.runtime.errors import RowloomError

SIGNALLED_WRITER = """
import signal, sys
from pathlib import Path
from rowloom.codegen.system.atomic import whole_file

number = signal.Signals[sys.argv[2]]
signal.signal(number, signal.Handlers[sys.argv[3]])
with whole_file(Path(sys.argv[1]), 3, force=True):
    signal.raise_signal(number)
"""


def write_with_signal(path, name, handler):
    return subprocess.run([sys.executable, "-c", SIGNALLED_WRITER, path, name, handler]).returncode


def test_syncs_the_file_before_its_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "new", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists())))
    write_whole(path, b"abc")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_failed_sync_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "old").write_text("precious")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RowloomError, match="No space left"):
        write_whole(path, b"abc")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


def test_a_file_system_that_cannot_sync_folders_will_do(tmp_path, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    write_whole(tmp_path / "new", b"abc")
    assert (tmp_path / "new").read_bytes() == b"abc"


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGQUIT", "SIGXCPU"])
def test_a_signal_leaves_only_the_old_file(tmp_path, name):
    (path := tmp_path / "old").write_text("precious")
    assert write_with_signal(path, name, "SIG_DFL") == 128 + signal.Signals[name]
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "precious"


def test_a_hangup_under_nohup_stops_nothing(tmp_path):
    assert write_with_signal(tmp_path / "new", "SIGHUP", "SIG_IGN") == 0
    assert (tmp_path / "new").read_bytes() == bytes(3)


def test_any_thread_may_write_and_the_handlers_are_put_back(tmp_path):
    before = signal.getsignal(signal.SIGHUP)
    write_whole(tmp_path / "a", b"a")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_whole, tmp_path / "b", b"b").result()
    assert signal.getsignal(signal.SIGHUP) == before and (tmp_path / "b").read_bytes() == b"b"
