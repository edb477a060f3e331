"""A child process that compiles the units sent to it."""

import gc
import json
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tvm

from rowloom.codegen.library.units import Unit
from rowloom.codegen.system.child import serve
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.definition import definition
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.tir.lowering import Kernel, Stage, compile_kernels, lower


def generate(unit: Unit) -> list[Kernel]:
    for format in unit.user_formats:
        format.install()
    arguments = [FORMATS[argument] if isinstance(argument, str) else argument for argument in unit.arguments]
    made = pkgutil.resolve_name(f"rowloom.schedules.{unit.function}")(TARGETS[unit.target], *arguments)
    return [made] if isinstance(made, Kernel) else list(made)


def _tir_listing(unit: Unit, kernels: list[Kernel], options: dict[str, Any]) -> Iterator[str]:
    for kernel in kernels:
        if kernel.name == "decode":
            yield f"# The format's definition\n\n{definition(FORMATS[unit.arguments[0]]).script()}"
        for stage in kernel.stages:
            if isinstance(stage, Stage):
                yield f"# {kernel.name}, as scheduled\n\n{stage.function.script()}"
        if kernel.name in ("decode", "repack"):  # their vector code is written during lowering
            lowered = lower(kernel, unit.symbol(kernel.name), tvm.target.Target(options))
            yield f"# {kernel.name}, as vector code\n\n{lowered.script()}"


def compile_unit(unit: Unit, stem: Path, listings: bool) -> None:
    kernels = generate(unit)
    options = TARGETS[unit.target].llvm_options(unit.platform.llvm_triple)
    module = compile_kernels({unit.symbol(kernel.name): kernel for kernel in kernels}, options)
    texts = {".json": json.dumps({kernel.name: kernel.parameters for kernel in kernels})}
    texts[".operators"] = json.dumps([kernel.declaration for kernel in kernels if kernel.declaration])
    if listings:
        texts[".tir"] = "\n\n".join(_tir_listing(unit, kernels, options))
        texts |= {".ll": module.inspect_source("ll"), ".s": module.inspect_source("s")}
    module.write_to_file(str(stem.with_suffix(".o")))
    for suffix, text in texts.items():
        stem.with_suffix(suffix).write_text(text)


if __name__ == "__main__":
    gc.freeze()  # or every collection walks all of TVM's modules
    serve(compile_unit)
