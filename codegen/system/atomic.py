"""Output files that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rowloom.codegen.system.signals import FATAL_SIGNALS, exit_on_signals
from rowloom.runtime.errors import RowloomError


def check_output(path: Path, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that would destroy something. Call it before any slow work."""
    if not path.parent.is_dir():
        raise RowloomError(f"the folder {path.parent} does not exist; create it or choose another output")
    if not path.exists():
        return
    if not path.is_file():
        raise RowloomError(f"{path} is not a regular file; name the file to write")
    if any(path.samefile(source) for source in inputs):
        raise RowloomError(f"{path} is also the input; choose another output")
    if not force:
        raise RowloomError(f"{path} exists; choose another output, or replace it with --force")


@contextmanager
def whole_file(path: Path, size: int, force: bool) -> Iterator[int]:
    """Lend the descriptor of `size` zero bytes, which become `path` if the block ends without an error."""
    check_output(path, force)
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise RowloomError(
            f"{path} needs {size / 1e6:,.1f} MB and its disk has {free / 1e6:,.1f} MB free; "
            "make room or choose another output"
        )
    partial = path.with_name(f"{path.name[:48]}.{secrets.token_hex(4)}.partial")
    with exit_on_signals(FATAL_SIGNALS):
        try:
            with partial.open("xb", buffering=0) as file:
                file.truncate(size)
                yield file.fileno()
                os.fsync(file.fileno())  # or a power cut could keep the new name and lose the bytes
            check_output(path, force)
            partial.replace(path)
        except OSError as error:
            if error.filename not in (None, str(partial)):
                raise
            raise RowloomError(f"cannot write {path}: {error.strerror}; nothing was changed") from error
        finally:
            partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def write_whole(path: Path, data: bytes) -> None:
    """Write or replace a small file."""
    with whole_file(path, len(data), force=True) as descriptor, open(descriptor, "wb", closefd=False) as file:
        file.write(data)


def _sync_folder(folder: Path) -> None:
    """Put a rename on the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A folder may be writable and not readable, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise OSError(error.errno, error.strerror, str(folder)) from error
