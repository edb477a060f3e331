"""codegen quantize"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rowloom.codegen.cli.options import (
    DefineOption,
    DryRunOption,
    ForceOption,
    InArgument,
    OutArgument,
    ThreadsOption,
)

TYPES = "BF16, Q8_0, Q6_0, Q5_0, Q4_0, IQ4_NL, MXFP4, their interleaved forms, Q8_K_R8, Q8_K_R16, F16 or F32."


def quantize(
    source: InArgument,
    out: OutArgument,
    type: Annotated[str, Argument(metavar="TYPE", help=TYPES)],
    imatrix: Annotated[
        Path | None, Option(help="An importance matrix from llama-imatrix, .dat or GGUF.")
    ] = None,
    output_tensor_type: Annotated[str | None, Option(metavar="TYPE", help="For output.weight.")] = None,
    token_embedding_type: Annotated[str | None, Option(metavar="TYPE", help="For token_embd.weight.")] = None,
    tensor_type: Annotated[
        list[str] | None,
        Option("--tensor-type", "--custom-q", metavar="RE=TYPE,...", help="For tensors whose names match."),
    ] = None,
    pure: Annotated[bool, Option("--pure", help="Give no tensor more bits than TYPE has.")] = False,
    leave_output_tensor: Annotated[bool, Option("--leave-output-tensor", help="Copy output.weight.")] = False,
    allow_requantize: Annotated[
        bool, Option("--allow-requantize", help="Accept weights that are already quantised.")
    ] = False,
    dry_run: DryRunOption = False,
    force: ForceOption = False,
    threads: ThreadsOption = None,
    define: DefineOption = None,
) -> None:
    """Quantise an F32, F16 or BF16 GGUF file."""
    from rowloom.codegen.files.choices import report
    from rowloom.codegen.files.patterns import split_list
    from rowloom.codegen.quantize import Recipe, quantize

    rules = split_list(tensor_type or [])
    recipe = Recipe(
        type, output_tensor_type, token_embedding_type, rules, pure, leave_output_tensor, allow_requantize
    )
    choices = quantize(source, out, recipe, imatrix=imatrix, dry_run=dry_run, force=force, threads=threads)
    print(report(choices, dry_run))
