"""Threads that work in the native library. They spin there between jobs, and sleep here when idle."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.memory import HUGE_PAGE, reserve

FEWER = "use fewer threads"


@contextmanager
def starting_threads(count: int) -> Iterator[None]:
    """Explains a thread that the system refuses to start."""
    try:
        yield
    except RuntimeError as error:
        raise RowloomError(f"the system does not let this process start {count} threads; {FEWER}") from error


class _Helpers:
    """All that the helper threads hold, so that an unused `ThreadPool` can be collected."""

    def __init__(self, library: ctypes.CDLL, size: int) -> None:
        self.library, self.process = library, os.getpid()
        self.state = reserve(library.rowloom_pool_bytes(size), "threads", FEWER, huge_pages=False)
        self.pointer: int = self.state.ctypes.data
        self.calls, self.sleeping, self.dismissed = 0, 0, False
        self.called = threading.Condition()
        self.threads = [threading.Thread(target=self._serve, args=(i,), daemon=True) for i in range(1, size)]

    def _serve(self, ith: int) -> None:
        seen = 0
        while not self.dismissed:
            with self.called:
                self.sleeping += 1
                while self.calls == seen:
                    self.called.wait()
                self.sleeping -= 1
                seen = self.calls
            self.library.rowloom_pool_serve(self.pointer, ith)

    def wake(self) -> None:
        self.calls += 1
        if self.sleeping:
            with self.called:
                self.called.notify_all()

    def dismiss(self) -> None:
        if self.process != os.getpid():
            return
        self.dismissed = True
        self.library.rowloom_pool_dismiss(self.pointer)
        self.wake()


class ThreadPool:
    """The calling thread and `threads - 1` helpers. It runs one job at a time."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.size, self._library = threads, library
        self._start(scratch_bytes=0)

    def _start(self, scratch_bytes: int) -> None:
        self._helpers = _Helpers(self._library, self.size)
        self.pointer = self._helpers.pointer
        self._scratch_bytes = -1
        self.reserve(scratch_bytes)
        self._dismiss = weakref.finalize(self, self._helpers.dismiss)
        try:
            with starting_threads(self.size):
                for thread in self._helpers.threads:
                    thread.start()
        except RowloomError:
            self.close()
            raise

    def wake(self) -> None:
        """Call this before reading `pointer` for a native call that runs a job."""
        if self._helpers.process != os.getpid():  # a forked child has no helpers, and maybe half a job
            self._start(self._scratch_bytes)
        self._helpers.wake()

    def reserve(self, scratch_bytes: int) -> None:
        """Give each thread at least this much scratch."""
        if scratch_bytes > self._scratch_bytes:
            stride = -(-scratch_bytes // 4096) * 4096
            # Huge pages are contiguous, so that a panel spreads evenly over the cache's sets.
            scratch = reserve(
                stride * self.size, "scratch", FEWER, huge_pages=stride * self.size >= HUGE_PAGE
            )
            self._library.rowloom_pool_set(self.pointer, self.size, scratch.ctypes.data, stride)
            self._scratch, self._scratch_bytes = scratch, stride

    def close(self) -> None:
        self._dismiss()
        for thread in self._helpers.threads:
            if thread.is_alive():
                thread.join()
