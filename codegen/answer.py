"""Show an answer as it is written."""

import io
import sys

from rowloom.codegen.progress import note
from rowloom.runtime.generation import Generation


def show_answer(generation: Generation, shown: list[str]) -> None:
    """Stream to stdout, then time it on stderr. After a Ctrl-C too, `shown` holds the pieces so far."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        for piece in generation:
            shown.append(piece)
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
    if generation.ending == "context":
        note("The answer stops here because the context is full; -c sets its size.")
    note(_timings(generation))


def _timings(generation: Generation) -> str:
    reused = f" after {generation.reused_tokens} cached" if generation.reused_tokens else ""
    return (
        f"prompt: {generation.prompt_tokens} tokens{reused}"
        f"{_speed(generation.prompt_tokens, generation.prompt_seconds)}; "
        f"answer: {len(generation.tokens)} tokens{_speed(generation.decoded_tokens, generation.decode_seconds)}"
    )


def _speed(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens else ""
