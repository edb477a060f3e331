"""Read messages from a terminal or a pipe."""

import contextlib
import io
import os
import select
import sys

PASTE_SECONDS = 0.05  # input that follows a line sooner than this was not typed


class MessageReader:
    """A message is a line, lines joined by a backslash at their end, or all that is pasted at once."""

    def __init__(self) -> None:
        self.interactive = sys.stdin.isatty()
        self._edits = False  # readline gives input() editing and history
        if self.interactive and sys.stdout.isatty():
            with contextlib.suppress(ImportError):
                import readline

                # A terminal that marks pastes lets them be edited before Enter sends them.
                readline.parse_and_bind("set enable-bracketed-paste on")
                readline.parse_and_bind("tab: self-insert")
                self._edits = True
        elif not self.interactive and isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)

    def read(self) -> str | None:
        """The next message, or None at the end of the input."""
        lines: list[str] = []
        try:
            while True:
                line = self._read_line(". " if lines else "> ")
                pasting = self.interactive and bool(select.select([sys.stdin], [], [], PASTE_SECONDS)[0])
                if not (pasting or line.endswith("\\")):
                    return "\n".join([*lines, line])
                lines.append(line if pasting else line[:-1])
        except EOFError:
            return "\n".join(lines) or None

    def _read_line(self, marker: str) -> str:
        if self._edits:
            return input(marker)
        if not self.interactive:
            return input()
        print(marker, end="", file=sys.stderr, flush=True)
        # Unbuffered, so that what follows the line is still there for `select` to see.
        line = os.fsdecode(os.read(sys.stdin.fileno(), io.DEFAULT_BUFFER_SIZE))
        if not line:
            raise EOFError
        return line.removesuffix("\n")
