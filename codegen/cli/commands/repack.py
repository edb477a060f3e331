"""codegen repack"""

from typing import Annotated

from typer import Option

from rowloom.codegen.cli.options import (
    DefineOption,
    DryRunOption,
    ForceOption,
    InArgument,
    OutArgument,
    ThreadsOption,
)
from rowloom.codegen.system.progress import note


def repack(
    source: InArgument,
    out: OutArgument,
    pattern: Annotated[
        list[str] | None,
        Option("--pattern", "--repack-pattern", metavar="RE,...", help="Only tensors whose names match one."),
    ] = None,
    undo: Annotated[
        bool, Option("--undo", help="Go from the interleaved types to their base types.")
    ] = False,
    dry_run: DryRunOption = False,
    force: ForceOption = False,
    threads: ThreadsOption = None,
    define: DefineOption = None,
) -> None:
    """Rewrite a GGUF file in the row-interleaved types, without loss."""
    from rowloom.codegen.files.choices import report
    from rowloom.codegen.files.patterns import split_list
    from rowloom.codegen.repack import repack

    choices = repack(
        source,
        out,
        patterns=split_list(pattern or []),
        undo=undo,
        dry_run=dry_run,
        force=force,
        threads=threads,
    )
    print(report(choices, dry_run))
    if undo and (unknown := sorted({choice.type.name for choice in choices if not choice.type.mainline})):
        note(f"mainline llama.cpp cannot read {out}, as it lacks {', '.join(unknown)}; ik_llama.cpp can")
