"""`codegen run`"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from rowloom.codegen.cli import options
from rowloom.codegen.cli.text_file import STDIN, read_text
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampling
from rowloom.runtime.text.template_process import TEMPLATE_PROCESS


def run(
    spec: options.ModelOption = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="What to answer.")] = None,
    file: Annotated[
        Path | None,
        Option("--file", "-f", help="Read the prompt from a file, after -p's if any. - is stdin."),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")
    ] = False,
    system: options.SystemOption = None,
    predict: options.PredictOption = -1,
    stop: options.StopOption = None,
    temperature: options.TemperatureOption = Sampling.temperature,
    top_k: options.TopKOption = Sampling.top_k,
    top_p: options.TopPOption = Sampling.top_p,
    min_p: options.MinPOption = Sampling.min_p,
    penalty: options.PenaltyOption = Sampling.repeat_penalty,
    penalty_span: options.PenaltySpanOption = Sampling.repeat_last_n,
    seed: options.SeedOption = -1,
    context: options.ContextOption = 0,
    threads: options.ThreadsOption = None,
    target: options.TargetOption = "native",
    no_repack: options.NoRepackOption = False,
) -> None:
    """Answer one prompt, from -p, -f or the standard input.

    Without -m, this downloads and converts SmolLM2-135M-Instruct, once.
    """
    from rowloom.codegen.cli.answer import show_answer
    from rowloom.codegen.loading import load_model
    from rowloom.runtime.generation import loop as generation

    sampling = Sampling(temperature, top_k, top_p, min_p, penalty, penalty_span, None if seed < 0 else seed)
    limits = (None if predict < 0 else predict, stop or ())
    if raw and system is not None:
        raise RowloomError("a system prompt needs the chat template; leave out --raw or --system-prompt")
    text = _gather_prompt(prompt, file, raw)
    if not (text if raw else text.strip()):
        raise RowloomError("the prompt is empty; give one with -p TEXT or -f FILE, or pipe it in")

    if not raw:
        TEMPLATE_PROCESS.start()
    with load_model(spec, threads, target, not no_repack, context or None) as model:
        if not raw and system is None and not model.chat_template.source:
            note("The model has no chat template, so it continues the prompt as with --raw.")
            raw = True
        if raw:
            answer = generation.complete(model, text, sampling, *limits)
        else:
            messages = [*generation.opening(system), {"role": "user", "content": text}]
            answer = generation.reply(model, messages, sampling, *limits)
        show_answer(answer, [])


def _gather_prompt(prompt: str | None, file: Path | None, raw: bool) -> str:
    if prompt is None and file is None and not sys.stdin.isatty():
        file = STDIN
    from_file = read_text(file) if file else ""
    # Raw text is continued from its exact end, so it loses only the line end that editors add.
    from_file = from_file.removesuffix("\n") if raw else from_file.rstrip()
    return "\n\n".join(part for part in (prompt, from_file) if part)
