"""Read the text files that users give."""

import fcntl
import os
import select
import stat
import sys
import termios
from pathlib import Path

from rowloom.runtime.errors import RowloomError

MAX_CHARACTERS = 1 << 25
STDIN = Path("-")


def read_text(path: Path) -> str:
    """UTF-8 text without its byte order mark and with plain line ends. `-` is the standard input."""
    name, source = ("the standard input", sys.stdin.fileno()) if path == STDIN else (path, path)
    not_utf8 = RowloomError(f"{name} is not UTF-8 text; save it as UTF-8")
    try:
        with open(source, encoding="utf-8-sig", closefd=path != STDIN) as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise not_utf8 from None
    if "\0" in text:
        raise not_utf8
    if len(text) > MAX_CHARACTERS:
        raise RowloomError(f"{name} is over the limit of {MAX_CHARACTERS} characters; shorten it")
    return text


def stdin_has_text() -> bool:
    """Whether a pipe or a file has input that nobody has read. It stays there, as for a shell's loop."""
    try:
        descriptor = sys.stdin.fileno()
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode) and not select.select([descriptor], [], [], 0)[0]:
            return True  # a slow program, such as a download, has yet to write it
        return not sys.stdin.isatty() and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:  # such as /dev/null
        return False
