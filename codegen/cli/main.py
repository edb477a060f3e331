"""The `codegen` command line.

Each module NAME of `rowloom.codegen.cli.commands` is a command: its function NAME, with typer's annotations.
A parameter that is a dataclass stands for a group of options.
"""

import importlib
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from rowloom.codegen.cli import commands
from rowloom.codegen.cli.option_groups import with_option_groups
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError

WORD_FLAG = re.compile(r"-[A-Za-z][a-z-]+")  # as llama.cpp spells -ngl and -no-cnv


def _refuse_unknown_flags(command: TyperCommand | TyperGroup, context: Any, arguments: list[str]) -> None:
    """The parser would read an unknown -ctk as -c with the value "tk", and -hf as -h and -f."""
    options = [each for each in command.get_params(context) if isinstance(each, TyperOption)]
    takes_value = {name: not each.is_flag for each in options for name in each.opts + each.secondary_opts}
    remaining = iter(arguments)
    for argument in remaining:
        name = argument.partition("=")[0]
        if argument == "--" or not (argument.startswith("-") or context.allow_interspersed_args):
            return
        if takes_value.get(argument):
            next(remaining, None)
        elif name not in takes_value and WORD_FLAG.fullmatch(name):
            context.fail(f"No such option: {name}")


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_unknown_flags(self, ctx, args)
        return super().parse_args(ctx, args)


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_unknown_flags(self, ctx, args)
        return super().parse_args(ctx, args)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. Bad input ends with one line on stderr and status 1; bad usage with 2."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            _application(arguments[0] if arguments else None)(arguments, prog_name="codegen")
    except (RowloomError, OSError, MemoryError) as error:
        note(f"error: {_describe(error)}")
        sys.exit(1)
    except KeyboardInterrupt:  # typer handles it only once the command runs
        sys.exit(130)


def _application(wanted: str | None) -> typer.Typer:
    application = typer.Typer(
        cls=_Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_codegen)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else names:  # one command does not wait for another's imports
        command = getattr(importlib.import_module(f"{commands.__name__}.{name}"), name)
        application.command(name, cls=_Command)(with_option_groups(command))
    return application


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rowloom {version('rowloom')}")
        raise typer.Exit


def _codegen(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Generate CPU kernels for GGUF formats, and run models with them."""


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller model or context"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
