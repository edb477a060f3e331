"""The cache: folders that are made once, checked at each use, and removed when least recently used.

An entry is the folder KIND/KEY. Its last file to be written lists the checksums of the others, so an entry
that is unfinished or damaged is simply made again.
"""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from rowloom.codegen.system.home import cache_dir
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.loader import checksum

CHECKSUMS = ".checksums"
PRUNED_KINDS = ("builds", "units", "glue", "libraries", "quantizers")
DEFAULT_LIMIT_MB = 2000
GRACE_SECONDS = 60  # for whoever was handed an entry to open its files
LEAST_FREE_BYTES = 16 << 20  # compilers report a full disk badly, so they do not start on less


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def use(entry: Path, needs: str | None = None) -> bool:
    """Whether an entry is whole, and has the file `needs` if given. If so, it counts as just used."""
    with contextlib.suppress(OSError):  # a read-only cache serves too
        os.utime(entry)
    try:
        checksums = json.loads((entry / CHECKSUMS).read_bytes())
        if not checksums or needs and needs not in checksums:
            return False
        return all(checksum(entry / name) == value for name, value in checksums.items())
    except (OSError, ValueError, TypeError, AttributeError):
        return False


def ensure(entry: Path, make: Callable[[Path], object], needs: str | None = None) -> Path:
    """Return a whole entry. If there is none, one process calls `make` with an empty folder to fill."""
    with in_use():
        if use(entry, needs):
            return entry
        with _naming_a_full_disk():
            _make_folder(entry.parent)
            with open(f"{entry}.lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not use(entry, needs):  # else another process has just made it
                    _make(entry, make)
    return entry


def files_of(folder: Path) -> list[str]:
    """The paths within a folder of all its files, but for the cache's own."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != CHECKSUMS)
    return sorted(str(path.relative_to(folder)) for path in files)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder on the cache's disk. Pruning removes those that a killed process left."""
    with in_use():
        _make_folder(cache_dir() / "scratch")
        with tempfile.TemporaryDirectory(dir=cache_dir() / "scratch") as folder, _naming_a_full_disk():
            yield Path(folder)


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """No process prunes the cache during this block."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # a cache that cannot be written cannot be pruned either
            cache_dir().mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(open(cache_dir() / "prune.lock", "a+b")), fcntl.LOCK_SH)
        yield


def prune() -> None:
    """Remove the least recently used entries until the rest fit the limit, unless the cache is in use."""
    limit = _limit_bytes()
    with contextlib.suppress(OSError), open(cache_dir() / "prune.lock", "a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(cache_dir() / "scratch", ignore_errors=True)
        entries = []
        for path in (path for kind in PRUNED_KINDS for path in (cache_dir() / kind).glob("*")):
            if path.suffix == ".lock":
                path.unlink()
            else:
                entries.append((path.lstat().st_mtime, path))
        total = 0
        for last_use, entry in sorted(entries, reverse=True):
            total += sum(path.lstat().st_blocks * 512 for path in (entry, *entry.rglob("*")))
            if total > limit and time.time() - last_use > GRACE_SECONDS:
                _remove(entry)


def _limit_bytes() -> int:
    megabytes = os.environ.get("ROWLOOM_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not megabytes.isdecimal():
        raise RowloomError(f"ROWLOOM_CACHE_MB is {megabytes!r}; set it to a whole number of megabytes")
    return int(megabytes) * 1_000_000


def _make(entry: Path, make: Callable[[Path], object]) -> None:
    _require_room()
    with scratch() as draft:
        make(draft)
        checksums = {name: checksum(draft / name) for name in files_of(draft)}
        (draft / CHECKSUMS).write_text(json.dumps(checksums))
        if not use(entry):  # a whole entry that only gains files may be in use, so its files never vanish
            _remove(entry)
        for name in [*checksums, CHECKSUMS]:
            (entry / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft / name, entry / name)


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        with contextlib.suppress(OSError):  # another process may have made the folder meanwhile
            path.unlink()
        path.mkdir(parents=True, exist_ok=True)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _require_room() -> None:
    if cache_dir().is_dir() and shutil.disk_usage(cache_dir()).free < LEAST_FREE_BYTES:
        raise _disk_is_full()


@contextlib.contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _disk_is_full() from error
        _require_room()  # a compiler's failure has no error number
        raise


def _disk_is_full() -> RowloomError:
    return RowloomError(f"the disk of {cache_dir()} is full; make room, or set ROWLOOM_HOME to another disk")
