"""Show an answer as it is written."""

import io
import re
import sys
from typing import TextIO

from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import printable
from rowloom.runtime.generation.loop import Generation

DIM, NORMAL = "\x1b[2m", "\x1b[0m"
CONTROL_CODE = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]")  # all but white space


def show_answer(generation: Generation) -> None:
    """Stream the answer to stdout and the reasoning to stderr, then give the timings on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    reasoning = False  # its last line is still open
    try:
        for text, kind in generation.parts():
            if generation.special or kind == "answer":
                if reasoning:
                    note("")
                reasoning = False
                _write(text, sys.stdout)
            elif kind == "reasoning":
                reasoning = True
                _write(text, sys.stderr, DIM)
    finally:
        print(file=sys.stderr if reasoning else sys.stdout, flush=True)
    if generation.ending == "context":
        note("The answer stops here because the context is full.")
    elif generation.reasoning and not generation.text:
        note("The model was still reasoning, and gave no answer.")
    note(_timings(generation))


def _write(text: str, stream: TextIO, style: str = "") -> None:
    if stream.isatty():  # a terminal would obey the escape codes in a model's tokens
        text = CONTROL_CODE.sub(lambda code: printable(code[0]), text)
        text = f"{style}{text}{NORMAL}" if style else text
    print(text, end="", file=stream, flush=True)


def _timings(answer: Generation) -> str:
    reused = f" after {answer.reused_tokens} cached" if answer.reused_tokens else ""
    reading = _speed(answer.prompt_tokens, answer.prompt_seconds)
    writing = _speed(answer.decoded_tokens, answer.decode_seconds)
    if answer.steps:
        writing += f", {answer.decoded_tokens / answer.steps:.2f} tokens a step"
    read, written = answer.prompt_tokens, len(answer.tokens)
    return f"prompt: {read} tokens{reused}{reading}; answer: {written} tokens{writing}"


def _speed(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens else ""
