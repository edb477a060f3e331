"""Options that several commands share. They mean what they mean in llama.cpp."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
