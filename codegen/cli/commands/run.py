"""`codegen run`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from rowloom.codegen.cli.answer_options import AnswerOptions, SamplingOptions
from rowloom.codegen.cli.escapes import unescape
from rowloom.codegen.cli.model_options import ModelOptions
from rowloom.codegen.cli.text_file import STDIN, read_text, stdin_has_text
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.text.template_process import TEMPLATE_PROCESS


def run(
    *,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="What to answer.")] = None,
    file: Annotated[
        Path | None,
        Option("--file", "-f", help="Read the prompt from a file, after -p's if any. - is stdin."),
    ] = None,
    raw: Annotated[
        bool,
        Option("--raw", "--no-conversation", "-no-cnv", help="Continue the prompt, with no chat template."),
    ] = False,
    single_turn: Annotated[bool, Option("--single-turn", "-st", hidden=True)] = False,  # as always
    model_options: ModelOptions,
    answer: AnswerOptions,
    sampling: SamplingOptions,
) -> None:
    """Answer one prompt, from -p, -f or the standard input.

    Without -m, this downloads and converts SmolLM2-135M-Instruct, once.
    """
    from rowloom.codegen.cli.answer import show_answer
    from rowloom.runtime.generation.loop import opening

    system, settings = answer.system_prompt(), answer.settings() | sampling.given()
    variables = answer.template_variables()
    if raw and (system is not None or answer.template_file or variables):
        raise RowloomError("a system prompt or template option needs the chat template; leave out --raw")
    if prompt is None and file is None and not sys.stdin.isatty():
        file = STDIN
    text = _gather_prompt(unescape(prompt) if prompt and answer.escape else prompt, file, raw)
    if not (text if raw else text.strip()):
        raise RowloomError("the prompt is empty; give one with -p TEXT or -f FILE, or pipe it in")

    if not raw:
        TEMPLATE_PROCESS.start()
    with answer.load(model_options) as model:
        if stdin_has_text():
            note("The piped input is not part of the prompt; add -f - to put it after -p's text.")
        if not raw and system is None and not model.chat_template.source:
            note("The model has no chat template, so it continues the prompt as with --raw.")
            raw = True
        if raw:
            generation = model.generate(text, **settings)
        else:
            messages = [*opening(system), {"role": "user", "content": text}]
            generation = model.chat(messages, chat_template_kwargs=variables, **settings)
        show_answer(generation)


def _gather_prompt(prompt: str | None, file: Path | None, raw: bool) -> str:
    from_file = read_text(file) if file else ""
    # Raw text is continued from its exact end, so it loses only the line end that editors add.
    from_file = from_file.removesuffix("\n") if raw else from_file.rstrip()
    return "\n\n".join(part for part in (prompt, from_file) if part)
