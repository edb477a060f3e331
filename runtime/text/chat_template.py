"""Lay a conversation out as the model expects it, by the template in its file."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.text.template_process import TEMPLATE_PROCESS
from rowloom.runtime.text.tokenizer import Tokenizer, check_unicode

MAX_SECONDS = 1  # of CPU time, and one more for each million characters of the messages
MAX_MEMORY = 1 << 28
MAX_OWN_TEXT = 1 << 18  # characters that a template may add to the messages
WAY_OUT = "give the whole prompt as raw text (--raw)"

TAG = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")
STAND_INS = range(0xD800, 0xDC00)  # halves of surrogate pairs, which valid text never holds

Message = Mapping[str, str]  # with the keys "role" and "content"
Variables = Mapping[str, Any]  # further values for a template, such as enable_thinking


class ChatTemplate:
    """A Jinja2 chat template in Transformers' dialect. `source` is empty for a model that has none."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self.tokenizer = tokenizer

    @classmethod
    def from_gguf(cls, file: GgufFile, tokenizer: Tokenizer) -> Self:
        return cls(file.text("tokenizer.chat_template", ""), tokenizer)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Variables | None = None,
    ) -> str:
        """The conversation as text, for reading: there, a message's text and control tokens look alike."""
        check_messages(messages)
        return self._run(_request_values(messages, add_generation_prompt, variables))

    def encode(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Variables | None = None,
    ) -> list[int]:
        """The conversation as tokens, with one BOS at most. Only the template can add control tokens."""
        check_messages(messages)
        # In a message, each character that could start a control token passes the template in disguise.
        # Tags that the template looks for, such as </think>, stay as they are.
        starts = sorted({spelling[0] for spelling in self.tokenizer.controls})
        if len(starts) > len(STAND_INS):
            raise RowloomError(f"the vocabulary marks ordinary text as control tokens; {WAY_OUT}")
        disguise = {ord(start): stand_in for start, stand_in in zip(starts, STAND_INS, strict=False)}
        reveal = {stand_in: start for start, stand_in in disguise.items()}
        tags = {tag for tag in set(TAG.findall(self.source)) if self.tokenizer.split_controls(tag) == [tag]}

        def protect(text: Any) -> Any:
            if isinstance(text, dict):
                return {protect(key): protect(value) for key, value in text.items()}
            if isinstance(text, list):
                return [protect(item) for item in text]
            if not isinstance(text, str):
                return text
            parts = re.split(f"({TAG.pattern})", text)
            return "".join(part if part in tags else part.translate(disguise) for part in parts)

        text = self._run(protect(_request_values(messages, add_generation_prompt, variables)))
        check_unicode(text.translate(reveal))
        fragments = self.tokenizer.split_controls(text)
        revealed = [part.translate(reveal) if isinstance(part, str) else part for part in fragments]
        return list(self.tokenizer.encode_fragments(revealed))

    def _run(self, values: dict[str, Any]) -> str:
        if not self.source:
            raise RowloomError(f"the model has no chat template; use an instruct model, or {WAY_OUT}")
        tokenizer = self.tokenizer
        length = len(json.dumps(values, ensure_ascii=False)) + 100 * len(values["messages"])
        request = {
            "source": self.source,
            "variables": {
                "bos_token": "" if tokenizer.bos is None else tokenizer.spellings[tokenizer.bos],
                "eos_token": "" if tokenizer.eos is None else tokenizer.spellings[tokenizer.eos],
                "tools": None,
                "documents": None,
                **values,
            },
            "seconds": MAX_SECONDS + length // 10**6,
            "bytes": MAX_MEMORY + 64 * length,
            "max_length": MAX_OWN_TEXT + 2 * length,
        }
        reply = TEMPLATE_PROCESS.ask(request)
        if "error" in reply:
            cause = " ".join(reply["error"].split())
            raise RowloomError(f"the chat template failed: {cause}; change the messages, or {WAY_OUT}")
        return reply["text"]


def _request_values(
    messages: Sequence[Message], add_generation_prompt: bool, variables: Variables | None
) -> dict[str, Any]:
    """What the caller gives a template, as plain JSON values."""
    own = {
        "messages": [dict(message) for message in messages],
        "add_generation_prompt": add_generation_prompt,
    }
    try:
        text = json.dumps({**(variables or {})}, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RowloomError(f"template variables must be a dictionary of JSON values: {error}") from None
    check_unicode(text)
    if taken := sorted(own.keys() & (variables or {}).keys()):
        raise RowloomError(f"the template variable {taken[0]} is set by the conversation; leave it out")
    return {**json.loads(text), **own}


def check_messages(messages: Sequence[Message]) -> int:
    """Refuse a malformed conversation, and return its length in characters."""
    if not messages:
        raise RowloomError("the conversation is empty; give at least one message")
    for message in messages:
        complete = isinstance(message, Mapping) and {"role", "content"} <= message.keys()
        if not complete or not all(isinstance(value, str) for value in message.values()):
            raise RowloomError("a message must be like {'role': 'user', 'content': 'Hello'}, all strings")
        if not re.fullmatch(r"\w+", message["role"]):
            raise RowloomError(f"{message['role'][:80]!r} is no role; use 'system', 'user' or 'assistant'")
        for value in message.values():
            check_unicode(value)
    return sum(len(message["content"]) for message in messages)


def read_chat_template(file: GgufFile, vocabulary: int) -> ChatTemplate | None:
    """The template and tokenizer of a model with so many embeddings, unless its file has no tokenizer."""
    if file.text("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return None
    tokenizer = Tokenizer.from_gguf(file)
    if len(tokenizer) > vocabulary:
        raise file.error(
            f"the tokenizer has {len(tokenizer)} tokens and the embeddings only {vocabulary}; "
            "convert the model again"
        )
    return ChatTemplate.from_gguf(file, tokenizer)
