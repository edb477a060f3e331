"""The options that shape an answer, for `run` and `chat`. They mean what they mean in llama.cpp."""

import json
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from rowloom.codegen.cli.escapes import unescape
from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.codegen.cli.text_file import read_text
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampling

if TYPE_CHECKING:
    from rowloom.runtime.model.model import Model


class Switch(StrEnum):
    ON = "on"
    OFF = "off"
    AUTO = "auto"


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
    presence_penalty: Annotated[
        float | None, Option("--presence-penalty", help="Taken from the logit of each recent token.")
    ] = None
    frequency_penalty: Annotated[
        float | None, Option("--frequency-penalty", help="Taken once for each time that it occurred.")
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
    template_json: Annotated[
        str,
        Option(
            "--chat-template-kwargs", metavar="JSON", help="Variables for the template.", show_default=False
        ),
    ] = "{}"
    reasoning: Annotated[
        Switch, Option("--reasoning", "-rea", help="Set the template's enable_thinking.")
    ] = Switch.AUTO
    reasoning_effort: Annotated[
        str | None, Option("--reasoning-effort", metavar="LEVEL", help="Set the template's reasoning_effort.")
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
    escape: Annotated[
        bool | None,
        Option("--escape/--no-escape", "-e", help=r"Read \n as a line end in -p too, or not even in --stop."),
    ] = None
    special: Annotated[
        bool, Option("--special", "-sp", help="Print all that the model writes, with its control tokens.")
    ] = False
    draft: Annotated[
        str,
        Option(
            "--draft",
            "--model-draft",
            "-md",
            metavar="lookup|self|none|MODEL",
            help="What guesses tokens ahead. It changes the speed, and never the text.",
        ),
    ] = "lookup"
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

    def template_variables(self) -> dict[str, Any]:
        try:
            variables = json.loads(self.template_json)
        except (ValueError, RecursionError):
            variables = None
        if not isinstance(variables, dict):
            example = json.dumps({"enable_thinking": False})
            raise BadParameter(
                f"give a JSON object, such as '{example}'", param_hint="--chat-template-kwargs"
            )
        if self.reasoning is not Switch.AUTO:
            variables["enable_thinking"] = self.reasoning is Switch.ON
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        return variables

    def settings(self) -> dict[str, Any]:
        """Arguments for the model's `generate` and `chat`."""
        stops = [stop if self.escape is False else unescape(stop) for stop in self.stop or ()]
        return {
            "max_tokens": None if self.predict < 0 else self.predict,
            "stop": stops,
            "special": self.special,
        }

    def load(self, model_options: ModelOptions) -> "Model":
        template = read_text(self.template_file) if self.template_file else None
        if template is not None and not template.strip():
            raise RowloomError(f"{self.template_file} is empty; give a Jinja2 chat template")
        model = model_options.load(self.context or None, draft=self.draft)
        if template:
            model.chat_template.source = template
        return model
