"""Show an answer as it is written."""

import io
import sys

from rowloom.codegen.system.progress import note
from rowloom.runtime.generation.loop import Generation


def show_answer(generation: Generation, shown: list[str]) -> None:
    """Stream to stdout, then time it on stderr. After a Ctrl-C too, `shown` holds the pieces so far."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        for piece in generation:
            shown.append(piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    if generation.ending == "context":
        note("The answer stops here because the context is full; -c sets its size.")
    note(_timings(generation))


def _timings(answer: Generation) -> str:
    reused = f" after {answer.reused_tokens} cached" if answer.reused_tokens else ""
    reading = _speed(answer.prompt_tokens, answer.prompt_seconds)
    writing = _speed(answer.decoded_tokens, answer.decode_seconds)
    read, written = answer.prompt_tokens, len(answer.tokens)
    return f"prompt: {read} tokens{reused}{reading}; answer: {written} tokens{writing}"


def _speed(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens else ""
