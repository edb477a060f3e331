"""Options that several commands share. They mean what they mean in llama.cpp."""

from typing import Annotated

from typer import Option

ModelOption = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A GGUF file, or a Hugging Face repository as OWNER/NAME[:QUANT] or OWNER/NAME/FILE.gguf.",
    ),
]
ThreadsOption = Annotated[
    int | None, Option("--threads", "-t", min=1, help="By default, one for each usable performance core.")
]
TargetOption = Annotated[str, Option("--target", help="The instruction set to generate kernels for.")]
NoRepackOption = Annotated[bool, Option("--no-repack", help="Run the weights in their stored layout.")]
