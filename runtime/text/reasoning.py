"""Tell a model's reasoning from its answer, by the tokens that mark them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rowloom.runtime.text.tokenizer import Tokenizer

OPENINGS = ("<think>", "[THINK]", "<seed:think>")
CLOSINGS = ("</think>", "[/THINK]", "</seed:think>", "<channel|>")
GEMMA_CHANNEL = "<|channel>"  # then "thought" and a line end
# gpt-oss writes messages: <|start|>assistant<|channel|>analysis<|message|>...<|end|>
HARMONY_HEADERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|end|>")
HARMONY_BODY = "<|message|>"
MAX_OPENING_TOKENS = 4

Kind = Literal["answer", "reasoning", "markup"]


class Part(NamedTuple):
    """A piece of a model's output. Markup is control tokens, and what else only gives it structure."""

    text: str
    kind: Kind


class ReasoningSplitter:
    """Sorts a reply into parts as it arrives."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._controls = tokenizer.controls
        self._harmony = HARMONY_BODY in tokenizer.controls or HARMONY_BODY in tokenizer.user_defined
        self._kind: Kind = "reasoning" if _ends_in_reasoning(tokenizer, prompt) else "answer"
        self._header = ""  # of the message that is about to begin, while the kind is "markup"
        self._after_marker = self._kind == "reasoning"
        self._answered = False
        self._owes_space = tokenizer.adds_space  # SentencePiece's, before the first word

    def add_special(self, spelling: str) -> list[Part]:
        """Take a control token or a user-defined one."""
        is_control = spelling in self._controls
        may_open = is_control or not self._answered  # later, an answer only talks about <think>
        if self._harmony and spelling in HARMONY_HEADERS:
            self._kind = "markup"
        elif self._harmony and spelling == HARMONY_BODY:
            self._begin("reasoning" if "analysis" in self._header else "answer")
        elif spelling == GEMMA_CHANNEL and may_open:
            self._kind = "markup"
        elif spelling in OPENINGS and may_open:
            self._begin("reasoning")
        elif spelling in CLOSINGS and (self._kind != "answer" or not self._answered):
            self._begin("answer")
        elif not is_control:
            return self.add_text(spelling)
        return [Part(spelling, "markup")]

    def add_text(self, text: str) -> list[Part]:
        if self._kind == "markup":
            header, line_end, rest = (text, "", "") if self._harmony else text.partition("\n")
            self._header += header
            if line_end:
                self._begin("reasoning")
            return [Part(header + line_end, "markup"), *(self.add_text(rest) if rest else [])]

        body = text.lstrip() if self._after_marker else text.removeprefix(" " * self._owes_space)
        self._owes_space = False
        self._after_marker = self._after_marker and not body
        self._answered = self._answered or (self._kind == "answer" and bool(body.strip()))
        parts = (Part(text[: len(text) - len(body)], "markup"), Part(body, self._kind))
        return [part for part in parts if part.text]

    def _begin(self, kind: Kind) -> None:
        self._kind, self._header = kind, ""
        self._after_marker = not self._harmony


def _ends_in_reasoning(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Some templates open the reasoning themselves."""
    end = tokenizer.decode(prompt[-MAX_OPENING_TOKENS:], special=True).rstrip()
    openings = [mark for mark in OPENINGS if mark in tokenizer.controls or mark in tokenizer.user_defined]
    return end.endswith((*openings, f"{GEMMA_CHANNEL}thought"))
