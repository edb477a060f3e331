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

TYPES = (
    "A mix: Q2_K, Q2_K_S, Q3_K_S, Q3_K_M, Q3_K_L, Q4_K_S, Q4_K_M, Q5_K_S, Q5_K_M, IQ3_KL or MXFP4_MOE. "
    "Or a type: Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, Q6_0, Q8_0, IQ4_NL, IQ4_XS, MXFP4, IQ2_K to IQ6_K, "
    "IQ2_KS to IQ5_KS, Q1_0, Q2_0, TQ2_0, IQ2_BN, BF16, F16, F32, an interleaved one such as Q4_K_R4, "
    "or one of --define."
)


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
