"""The loop of `codegen chat`."""

import contextlib
import io
import sys
from collections.abc import Callable

from rowloom.codegen.cli.answer import show_answer
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import Generation
from rowloom.runtime.text.chat_template import Message

HELP = "Ctrl-C stops an answer, /clear starts afresh, /exit or Ctrl-D leaves. End a line with \\ to go on."

Replier = Callable[[list[Message]], Generation]


def converse(reply: Replier, opening: list[Message]) -> None:
    """Answer each message on stdin. At a terminal, an error costs one message; otherwise it is the end."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        note(HELP)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)

    messages = list(opening)
    while True:
        try:
            text = _read_message(interactive)
            if text is None or text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                messages = list(opening)
            elif text.strip():
                messages = _take_turn(reply, messages, text)
        except (KeyboardInterrupt, RowloomError) as error:
            if not interactive:
                raise
            note(f"error: {error}; /clear starts afresh" if isinstance(error, RowloomError) else f"\n{HELP}")


def _read_message(interactive: bool) -> str | None:
    lines: list[str] = []
    try:
        while (line := _read_line(". " if lines else "> ", interactive)).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) or None
    return "\n".join([*lines, line])


def _read_line(marker: str, interactive: bool) -> str:
    if interactive and sys.stdout.isatty():
        return input(marker)
    if interactive:
        print(marker, end="", file=sys.stderr, flush=True)
    return input()


def _take_turn(reply: Replier, messages: list[Message], text: str) -> list[Message]:
    asked = [*messages, {"role": "user", "content": text}]
    shown: list[str] = []
    try:
        show_answer(reply(asked), shown)
    except KeyboardInterrupt:
        note("Stopped." if shown else "Stopped before the answer began, so the message is dropped.")
        if not shown:
            return messages
    return [*asked, {"role": "assistant", "content": "".join(shown)}]
