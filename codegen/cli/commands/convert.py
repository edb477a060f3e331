"""codegen convert"""

from typing import Annotated

from typer import Argument, Option

from rowloom.codegen.cli.options import DefineOption, ForceOption, OutArgument, ThreadsOption


def convert(
    source: Annotated[
        str, Argument(metavar="HF_REPO_OR_FOLDER", help="A llama or qwen model in safetensors.")
    ],
    out: OutArgument,
    type: Annotated[
        str | None,
        Option("--type", "--outtype", help="As for `codegen quantize`. By default, the model's precision."),
    ] = None,
    force: ForceOption = False,
    threads: ThreadsOption = None,
    define: DefineOption = None,
) -> None:
    """Make a GGUF file from a Hugging Face model."""
    from rowloom.codegen.convert import convert
    from rowloom.codegen.files.choices import report

    print(report(convert(source, out, type, force=force, threads=threads)))
