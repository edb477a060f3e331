"""The `codegen` command line.

Each module NAME of `rowloom.codegen.cli.commands` is a command: its function NAME, with typer's annotations.
"""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence

import typer

from rowloom.codegen.cli import commands
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Bad input ends with one line on stderr and status 1; bad usage with 2."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    try:
        _application(arguments[0] if arguments else None)(arguments, prog_name="codegen")
    except (RowloomError, OSError, MemoryError) as error:
        note(f"error: {' '.join(_describe(error).splitlines())}")
        sys.exit(1)
    except KeyboardInterrupt:  # typer handles it only once the command runs
        sys.exit(130)


def _application(wanted: str | None) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback(help="Generate CPU kernels for GGUF formats, and run models with them.")(
        lambda: None
    )
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else names:  # one command does not wait for another's imports
        application.command(name)(getattr(importlib.import_module(f"{commands.__name__}.{name}"), name))
    return application


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller model or context"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
