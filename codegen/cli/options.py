"""Options that several commands share. They mean what they mean in llama.cpp."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from rowloom.codegen.system.paths import user_path


def _define(context: Context, paths: list[Path] | None) -> list[Path] | None:
    """The formats are there for as long as the command runs."""
    if paths:
        from rowloom.codegen.library.user_formats import define_files, forget_format

        for name in define_files(map(user_path, paths)):
            context.call_on_close(partial(forget_format, name))
    return paths


DefineOption = Annotated[
    list[Path] | None,
    Option(
        "--define",
        metavar="FILE.py",
        callback=_define,
        help="Run this Python file, and add the formats at its top level. May be repeated.",
    ),
]
ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        "--hf-repo",
        "-hf",
        "-hfr",
        metavar="MODEL",
        help="A GGUF file, or a Hugging Face repository as OWNER/NAME[:QUANT] or OWNER/NAME/FILE.gguf.",
    ),
]
ThreadsOption = Annotated[
    int | None, Option("--threads", "-t", min=1, help="By default, one for each usable performance core.")
]
TargetOption = Annotated[str, Option("--target", help="The instruction set to generate kernels for.")]
NoRepackOption = Annotated[bool, Option("--no-repack", "-nr", help="Run the weights in their stored layout.")]
InArgument = Annotated[Path, Argument(metavar="IN", help="A GGUF file, or any shard of a split one.")]
OutArgument = Annotated[Path, Argument(metavar="OUT", help="The GGUF file to write.")]
ForceOption = Annotated[bool, Option("--force", help="Replace OUT if it exists.")]
DryRunOption = Annotated[
    bool, Option("--dry-run", help="List what each tensor would become, and write nothing.")
]
