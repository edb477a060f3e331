import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from rowloom.codegen.system import cache
from rowloom.codegen.system.home import cache_dir
from rowloom.runtime import RowloomError

CONTENT = bytes(range(256)) * 1600  # 0.4 MB


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path))


def entry(key, made=None):
    def make(folder):
        (folder / "file").write_bytes(CONTENT)
        if made is not None:
            made.append(key)

    return cache.ensure(cache_dir() / "units" / key, make)


def replace_with_a_file(path):
    shutil.rmtree(path)
    path.touch()


DAMAGE = {
    "cut": lambda folder: os.truncate(folder / "file", 100),
    "zeroed": lambda folder: (folder / "file").write_bytes(bytes(len(CONTENT))),
    "deleted": lambda folder: (folder / "file").unlink(),
    "empty list": lambda folder: (folder / cache.CHECKSUMS).write_text(""),
    "other list": lambda folder: (folder / cache.CHECKSUMS).write_text("[1]"),
    "entry is a file": replace_with_a_file,
    "kind is a file": lambda folder: replace_with_a_file(folder.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again_once(damage):
    made = []
    DAMAGE[damage](entry("a", made))
    assert (entry("a", made) / "file").read_bytes() == (entry("a", made) / "file").read_bytes() == CONTENT
    assert made == ["a", "a"]


def test_of_several_makers_one_works():
    made = []
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(entry, "a" * 8, [made] * 8))) == 1
    assert made == ["a"]


def test_pruning_keeps_the_most_recently_used_and_waits_for_builds(monkeypatch):
    def kept():
        cache.prune()
        return sorted(path.name for path in (cache_dir() / "units").iterdir() if path.is_dir())

    monkeypatch.setenv("ROWLOOM_CACHE_MB", "1")
    folders = [entry(key) for key in "abcd"]
    assert kept() == list("abcd")  # their callers may be about to open them
    for last_use, folder in enumerate(folders):
        os.utime(folder, (last_use, last_use))
    entry("a")
    with cache.in_use():
        assert kept() == list("abcd")
    assert kept() == list("ad")


def test_a_full_disk_is_named(monkeypatch):
    def fill(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_in_a_compiler(folder):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
        raise ChildProcessError("the C compiler failed")

    for make in (fill, fill_in_a_compiler):
        with pytest.raises(RowloomError, match=f"the disk of {cache_dir()} is full"):
            cache.ensure(cache_dir() / "units" / "a", make)
    assert not [path for path in cache_dir().glob("*/*") if path.is_dir()]
