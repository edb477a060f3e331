"""The `codegen` program: what concerns the whole process, around the command line."""

import os
import signal
import sys


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on our cores
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that drafts are removed
    from rowloom.codegen.cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
