"""The `codegen` program: what concerns the whole process, around the command line."""

import os

from rowloom.codegen.system.signals import STOP_REQUESTS, exit_on_signals


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on our cores
    with exit_on_signals(STOP_REQUESTS):
        from rowloom.codegen.cli.main import main as run_command

        run_command()


if __name__ == "__main__":
    main()
