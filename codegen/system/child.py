"""A Python module in a process of its own, whose crash or hang costs only the call in work."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

from rowloom.runtime.errors import RowloomError

PASSED_ON = (RowloomError, OSError, MemoryError)  # to the parent, which puts them in one line
# TVM imports PyTorch wherever it is installed, which would double a child's time to start.
_RUN_MODULE = """
import runpy, sys
sys.modules["torch"] = None
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


class Child:
    """Runs a module as `python -m` does. The module calls `serve`."""

    def __init__(self, module: str, *arguments: str, silent: bool = False) -> None:
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _RUN_MODULE, module, *arguments],
            env=os.environ | environment,
            process_group=0,  # Ctrl-C is for the parent to handle
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if silent else None,
        )

    def ask(self, *arguments: object, timeout: float | None = None) -> Any:
        """The served function's result. After a ChildProcessError, the child is gone."""
        try:
            pickle.dump(arguments, self._process.stdin)
            self._process.stdin.flush()
            if not connection.wait([self._process.stdout], timeout):
                self.kill()
                raise ChildProcessError(f"no answer in {timeout:.0f} s")
            answer = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise ChildProcessError("it crashed or hung") from None
        if isinstance(answer, PASSED_ON):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self, grace: float = 0) -> None:
        """The child has `grace` seconds to finish its call and end by itself."""
        with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(grace)
        self.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass


def serve(function: Callable[..., object]) -> None:
    """Answer the parent until it is gone."""
    with contextlib.suppress(BrokenPipeError, EOFError), open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # libraries that print must not garble the answers
        while True:
            arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = function(*arguments)
            except PASSED_ON as error:
                answer = error
            pickle.dump(answer, answers)
            answers.flush()
