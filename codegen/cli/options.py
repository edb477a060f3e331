"""Options that several commands share. They mean what they mean in llama.cpp."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
ContextOption = Annotated[
    int, Option("--ctx-size", "-c", min=0, help="Tokens in the context. 0 takes the model's own.")
]

SystemOption = Annotated[
    str | None,
    Option("--system-prompt", "-sys", metavar="TEXT", help="Instructions before the first message."),
]
PredictOption = Annotated[
    int, Option("--n-predict", "-n", min=-1, help="Tokens in an answer, at most. -1 is no limit.")
]
StopOption = Annotated[
    list[str] | None,
    Option("--stop", "--reverse-prompt", "-r", metavar="TEXT", help="End before this text. May be repeated."),
]
TemperatureOption = Annotated[float, Option("--temp", help="0 always takes the likeliest token.")]
TopKOption = Annotated[int, Option("--top-k", help="Keep this many likeliest tokens. 0 keeps all.")]
TopPOption = Annotated[float, Option("--top-p", help="Keep the likeliest tokens up to this probability.")]
MinPOption = Annotated[float, Option("--min-p", help="Drop tokens below this share of the likeliest one.")]
PenaltyOption = Annotated[float, Option("--repeat-penalty", help="Over 1 discourages recent tokens.")]
PenaltySpanOption = Annotated[
    int, Option("--repeat-last-n", help="Tokens that count as recent. -1 is the whole context.")
]
SeedOption = Annotated[int, Option("--seed", "-s", min=-1, help="-1 is a random one.")]
InArgument = Annotated[Path, Argument(metavar="IN", help="A GGUF file, or any shard of a split one.")]
OutArgument = Annotated[Path, Argument(metavar="OUT", help="The GGUF file to write.")]
ForceOption = Annotated[bool, Option("--force", help="Replace OUT if it exists.")]
DryRunOption = Annotated[
    bool, Option("--dry-run", help="List what each tensor would become, and write nothing.")
]
