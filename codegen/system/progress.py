"""Progress and remarks, on stderr."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rowloom.runtime.errors import printable

T = TypeVar("T")


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def bar(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar, and yield the function that advances it by an amount. Without a total, it pulses.

    A log or a pipe gets the description alone, once.
    """
    if not sys.stderr.isatty():
        note(description)
        yield lambda amount: None
        return

    from rich import console, progress

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=4,
    )
    with display:
        task = display.add_task(printable(description), total=total)
        yield lambda amount: display.advance(task, amount)
        display.update(task, total=1, completed=1)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Iterate under a bar."""
    with bar(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def timed_bar(description: str, start: float, seconds: float) -> Iterator[Callable[[], None]]:
    """A bar for work that ends by the clock. Yields the function that brings it up to date."""
    with bar(description, seconds) as advance:

        def tick() -> None:
            nonlocal start
            last, start = start, time.monotonic()
            advance(start - last)

        yield tick
