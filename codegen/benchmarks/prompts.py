"""The prompts that `codegen bench --prompts` answers."""

import json
from typing import NamedTuple

from rowloom.runtime.errors import RowloomError

NO_KIND = "prompts"


class Prompt(NamedTuple):
    kind: str
    text: str


def parse_prompts(text: str, name: str) -> list[Prompt]:
    """A prompt on each line: plain text, or in a .jsonl file an object such as Spec-Bench's."""
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if name.lower().endswith((".jsonl", ".json")):
            prompts.append(_from_json(line, f"{name}, line {number}"))
        else:
            prompts.append(Prompt(NO_KIND, line.strip()))
    if not prompts:
        raise RowloomError(f"{name} has no prompts; put one on each line")
    return prompts


def _from_json(line: str, place: str) -> Prompt:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    match entry:
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return Prompt(str(entry.get("category") or NO_KIND), text)
    raise RowloomError(
        f'{place} is no prompt; write each on one line, like {{"category": "chat", "prompt": "Hi"}}'
    )
