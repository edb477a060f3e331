"""The child process that renders chat templates. One serves all models, and ends with this process."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).with_name("template_sandbox.py")


class TemplateProcess:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def start(self) -> None:
        """Start the process ahead of need, without waiting for it."""
        with self._lock:
            self._running()

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        """The reply has either a "text" or an "error"."""
        with self._lock:
            child, line = self._running(), b""
            assert child.stdin and child.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    child.stdin.write(json.dumps(request).encode() + b"\n")
                    child.stdin.flush()
                line = child.stdout.readline()
                status = None if line else child.wait()
            finally:
                if not line:  # after a Ctrl-C, a late reply must not be taken for the next one
                    self._stop()
        if status == -signal.SIGPROF:
            return {"error": f"it did not finish in {request['seconds']} s"}
        reply: dict[str, str] = json.loads(line) if line else {"error": f"its process ended with {status}"}
        return reply

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None

    def _running(self) -> subprocess.Popen[bytes]:
        if self._child and self._child.poll() is not None:
            self._stop()
        # In a session of its own, the child does not see the terminal's Ctrl-C.
        self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        return self._child

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()


TEMPLATE_PROCESS = TemplateProcess()
