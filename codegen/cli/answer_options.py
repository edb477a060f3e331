"""The options that shape an answer, for `run` and `chat`. They mean what they mean in llama.cpp."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.codegen.cli.text_file import read_text
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampling

if TYPE_CHECKING:
    from rowloom.runtime.model.model import Model


@dataclass(frozen=True)
class SamplingOptions:
    """What is left out comes from the model's file, or else from `Sampling`."""

    temperature: Annotated[
        float | None, Option("--temp", "--temperature", help="0 always takes the likeliest token.")
    ] = None
    top_k: Annotated[int | None, Option("--top-k", help="Keep this many likeliest tokens. 0 keeps all.")] = (
        None
    )
    top_p: Annotated[
        float | None, Option("--top-p", help="Keep the likeliest tokens up to this probability.")
    ] = None
    min_p: Annotated[
        float | None, Option("--min-p", help="Drop tokens below this share of the likeliest one.")
    ] = None
    repeat_penalty: Annotated[
        float | None, Option("--repeat-penalty", help="Over 1 discourages recent tokens.")
    ] = None
    repeat_last_n: Annotated[
        int | None, Option("--repeat-last-n", help="Tokens that count as recent. -1 is the whole context.")
    ] = None
    seed: Annotated[int, Option("--seed", "-s", min=-1, help="-1 is a random one.")] = -1

    def __post_init__(self) -> None:
        Sampling(**self.given())  # a bad value is refused before the wait for the model

    def given(self) -> dict[str, Any]:
        values = vars(self) | {"seed": None if self.seed < 0 else self.seed}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class AnswerOptions:
    system: Annotated[
        str | None,
        Option("--system-prompt", "-sys", metavar="TEXT", help="Instructions before the first message."),
    ] = None
    system_file: Annotated[
        Path | None, Option("--system-prompt-file", "-sysf", help="Read the system prompt from a file.")
    ] = None
    template_file: Annotated[
        Path | None, Option("--chat-template-file", help="A Jinja2 template to use in place of the model's.")
    ] = None
    predict: Annotated[
        int,
        Option(
            "--n-predict", "--predict", "-n", min=-2, help="Tokens in an answer, at most. -1 is no limit."
        ),
    ] = -1
    stop: Annotated[
        list[str] | None,
        Option(
            "--stop", "--reverse-prompt", "-r", metavar="TEXT", help="End before this text. May be repeated."
        ),
    ] = None
    context: Annotated[
        int, Option("--ctx-size", "-c", min=0, help="Tokens in the context. 0 takes the model's own.")
    ] = 0
    # These ask llama.cpp for what rowloom always does.
    usual: Annotated[bool, Option("--jinja", "--no-display-prompt", "--no-warmup", hidden=True)] = False

    def system_prompt(self) -> str | None:
        if self.system_file is None:
            return self.system
        if self.system is not None:
            raise RowloomError("give --system-prompt or --system-prompt-file, not both")
        return read_text(self.system_file).rstrip()

    def limits(self) -> dict[str, Any]:
        """Arguments for the model's `generate` and `chat`."""
        return {"max_tokens": None if self.predict < 0 else self.predict, "stop": self.stop or ()}

    def load(self, model_options: ModelOptions) -> "Model":
        template = read_text(self.template_file) if self.template_file else None
        if template is not None and not template.strip():
            raise RowloomError(f"{self.template_file} is empty; give a Jinja2 chat template")
        model = model_options.load(self.context or None)
        if template:
            model.chat_template.source = template
        return model
