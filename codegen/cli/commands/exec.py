"""`codegen exec`"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rowloom.codegen.cli.options import ModelOption, TargetOption
from rowloom.codegen.system.processes import exit_as, replace_process, run_passing_signals
from rowloom.runtime.errors import RowloomError


def exec(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="A program that uses ggml.")],
    model: ModelOption = None,
    require: Annotated[bool, Option("--require", help="Fail unless the program ran on the kernels.")] = False,
    target: TargetOption = "native",
    kernels: Annotated[
        Path | None,
        Option(metavar="DIR", help="Use this folder from `codegen build --adapter`, and compile nothing."),
    ] = None,
) -> None:
    """Run llama.cpp or another ggml program on the kernels. With -m, build only that model's formats."""
    if not shutil.which(command[0]):  # refused before the wait for the kernels
        raise RowloomError(f"{command[0]}: no such program")
    environment = preloading(_adapters_in(kernels) if kernels else _build_adapters(model, target))
    if not require:
        replace_process(command, environment)

    # An adapter that takes nothing stops its process at once. The receipt shows that one was reached at all.
    with tempfile.NamedTemporaryFile(prefix="rowloom-receipt-") as receipt:
        status = run_passing_signals(
            command, environment | {"ROWLOOM_REQUIRE": "1", "ROWLOOM_RECEIPT": receipt.name}
        )
        engaged = bool(receipt.read(1))
    if status == 0 and not engaged:
        raise RowloomError(f"{command[0]} ran no model on the kernels, and --require was given")
    exit_as(status)


def _adapters_in(folder: Path) -> list[Path]:
    if found := sorted(folder.absolute().glob("librowloom-*.so")):
        return found
    raise RowloomError(
        f"{folder} has no adapter; make one with `codegen build --adapter llama.cpp --out {folder}`"
    )


def _build_adapters(model: str | None, target: str) -> list[Path]:
    """One for each host that can read the model, as the command may be a script that starts either."""
    from rowloom.codegen.library import builder
    from rowloom.codegen.library.adapters import ADAPTERS, formats_for_hosts
    from rowloom.codegen.model_source import resolve_model
    from rowloom.runtime.gguf.file import GgufFile

    adapters, formats = list(ADAPTERS), None
    if model is not None:
        file = GgufFile.open(resolve_model(model))
        adapters = [adapter for adapter in adapters if not adapter.unreadable_types(file)] or adapters
        formats = formats_for_hosts(file, adapters)
    folder = builder.build(target, formats, adapters=[adapter.host for adapter in adapters])
    return [folder.absolute() / adapter.file_name for adapter in adapters]


def preloading(libraries: list[Path]) -> dict[str, str]:
    """This environment, with the libraries of one folder preloaded before any others."""
    environment, folder = dict(os.environ), str(libraries[0].parent)

    def prepend(variable: str, *entries: str) -> None:
        environment[variable] = ":".join(filter(None, [*entries, environment.get(variable)]))

    if set(folder) & set(":;$"):
        raise RowloomError(f"Linux cannot preload from {folder}; set ROWLOOM_HOME to a path without : ; or $")
    if " " in folder:  # it would end an entry of LD_PRELOAD, but not one of the search path
        prepend("LD_LIBRARY_PATH", folder)
        prepend("LD_PRELOAD", *(library.name for library in libraries))
    else:
        prepend("LD_PRELOAD", *map(str, libraries))
    return environment
