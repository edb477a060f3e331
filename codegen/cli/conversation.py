"""The loop of `codegen chat`."""

import re
from collections.abc import Callable

from rowloom.codegen.cli.answer import show_answer
from rowloom.codegen.cli.terminal import MessageReader
from rowloom.codegen.system.progress import note
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import Generation
from rowloom.runtime.text.chat_template import Message

HINT = "/help lists the commands, and /exit or Ctrl-D leaves."
HELP = (
    "/clear  forgets all but the system prompt",
    "/help   shows this list",
    "/exit   leaves, as do /quit and Ctrl-D",
    "Ctrl-C stops an answer. End a line with \\ to go on in the next. Pasted lines make one message.",
)
COMMAND = re.compile(r"/(\w+|\?)")  # alone in a message
TEMPLATE_SWITCHES = ("/think", "/no_think")  # for Qwen3 and SmolLM3

Replier = Callable[[list[Message]], Generation]


def converse(reply: Replier, opening: list[Message]) -> None:
    """Answer each message on stdin. At a terminal, an error costs one message; otherwise it is the end."""
    reader = MessageReader()
    if reader.interactive:
        note(HINT)
    messages = list(opening)
    while True:
        try:
            text = reader.read()
            if text is None or (word := text.strip()) in ("/exit", "/quit"):
                return
            if word == "/clear":
                messages = list(opening)
            elif word in ("/help", "/?"):
                for line in HELP:
                    note(line)
            elif COMMAND.fullmatch(word) and word not in TEMPLATE_SWITCHES:
                note(f"There is no command {word}; {HINT}")
            elif word:
                messages = _take_turn(reply, messages, text)
        except KeyboardInterrupt:
            if not reader.interactive:
                raise
            note("")
            note(HINT)
        except RowloomError as error:
            if not reader.interactive:
                raise
            note(f"error: {error}; /clear starts afresh")


def _take_turn(reply: Replier, messages: list[Message], text: str) -> list[Message]:
    asked = [*messages, {"role": "user", "content": text}]
    generation = reply(asked)
    try:
        show_answer(generation)
    except KeyboardInterrupt:
        if not generation.text:
            note("Stopped before the answer began, so the message is dropped.")
            return messages
        note("Stopped.")
    if generation.reasoning and not generation.text:  # Mistral's templates refuse an empty answer
        note("The message is dropped.")
        return messages
    answer = {"role": "assistant", "content": generation.text}
    if generation.reasoning:  # the template decides whether the model sees it again
        answer["reasoning_content"] = generation.reasoning
    return [*asked, answer]
