"""Signals that would end the process before it has removed its unfinished files."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# From `kill`, and from a terminal that closes. Python already turns Ctrl-C into an exception.
STOP_REQUESTS = (signal.SIGTERM, signal.SIGHUP)
# With Ctrl-\, and what timers, CPU limits and batch systems send.
FATAL_SIGNALS = (
    *STOP_REQUESTS,
    signal.SIGQUIT,
    signal.SIGALRM,
    signal.SIGXCPU,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


@contextmanager
def exit_on_signals(signals: Iterable[signal.Signals]) -> Iterator[None]:
    """Raise SystemExit for these signals, so that `finally` blocks run.

    A signal that the program handles, or ignores as under nohup, is left alone.
    """
    exiting = False

    def exit_once(number: int, _: object) -> None:
        nonlocal exiting
        if not exiting:  # a closing terminal sends SIGHUP twice, and the second must not cut the clean-up
            exiting = True
            raise SystemExit(128 + number)

    may_handle = threading.current_thread() is threading.main_thread()
    taken = [number for number in signals if may_handle and signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, exit_once)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
