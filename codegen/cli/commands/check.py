"""`codegen check`"""

from typing import Annotated

from typer import Option

from rowloom.codegen.cli import options
from rowloom.runtime.errors import RowloomError


def check(
    formats: Annotated[str | None, Option(help="Formats, with commas. By default, all.")] = None,
    target: options.TargetOption = "native",
    define: options.DefineOption = None,
) -> None:
    """Hold this CPU's decoders, repacking and products against the formats' definitions."""
    from rowloom.codegen.library.builder import build
    from rowloom.codegen.library.checking import check_library
    from rowloom.codegen.library.cpu import this_cpu
    from rowloom.codegen.library.layouts import find_formats
    from rowloom.codegen.library.machine import find_targets, require_target
    from rowloom.codegen.library.toolchain import require_compiler

    require_compiler()
    targets, names = find_targets(target), find_formats(formats)
    for each in targets:
        require_target(each, this_cpu(), "check it on a machine that has it")
    wrong = []
    for each in targets:
        for finding in check_library(build(each.name, names), names):
            layouts = f", also as {', '.join(finding.layouts)}" if finding.layouts else ""
            verdict = f"WRONG: {finding.fault}" if finding.fault else f"ok{layouts}"
            print(f"{each.name} {finding.format:<11} {verdict}", flush=True)
            wrong += [finding.format] if finding.fault else []
    if wrong:
        raise RowloomError(f"the kernels of {', '.join(dict.fromkeys(wrong))} differ from their definitions")
