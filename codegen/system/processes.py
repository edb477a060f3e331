"""Running a user's command so that it behaves as if it had been started directly. For Linux."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
PR_SET_PDEATHSIG = 1
SI_KERNEL = 0x80


def replace_process(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the command
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def run_passing_signals(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The command's exit status, or the negated number of the signal that ended it."""
    prctl, awaited = ctypes.CDLL(None).prctl, {*PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, it would never come
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare_child() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)
    while child.poll() is None:
        received = signal.sigtimedwait(awaited, 1)  # a library's thread may have swallowed the SIGCHLD
        # A terminal signals the command itself, and llama.cpp takes a second Ctrl-C to mean "quit at once".
        if received and received.si_signo != signal.SIGCHLD and received.si_code != SI_KERNEL:
            child.send_signal(received.si_signo)
    return child.returncode


def exit_as(status: int) -> NoReturn:
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)
