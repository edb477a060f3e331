"""Turn an answer's tokens into text, up to the first stop string."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rowloom.runtime.text.reasoning import Kind, Part, ReasoningSplitter
from rowloom.runtime.text.tokenizer import Tokenizer


class _Piece(NamedTuple):
    text: str  # as stop strings see it: empty for a control token that none of them names
    special: str = ""  # the spelling of a control token or a user-defined one


class Transcript:
    """The text so far, in whole characters. An end of it that may grow into a stop string is held back."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Sequence[str], splitter: ReasoningSplitter | None = None
    ) -> None:
        self.parts: list[Part] = []
        self._tokenizer = tokenizer
        self._stops = stops
        self._splitter = splitter
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: deque[_Piece] = deque()

    def add(self, token: int) -> bool:
        """Take the next token, and say whether it completes a stop string."""
        tokenizer = self._tokenizer
        spelling = tokenizer.spellings[token]
        if spelling in tokenizer.controls:
            named = any(spelling in stop for stop in self._stops)
            self._held.append(_Piece(spelling if named else "", spelling))
        elif spelling in tokenizer.user_defined:
            self._hold_text(self._decoder.decode(b"", final=True))
            self._held.append(_Piece(spelling, spelling))
        else:
            self._hold_text(self._decoder.decode(tokenizer.piece(token)))

        held = "".join(piece.text for piece in self._held)
        if starts := [held.index(stop) for stop in self._stops if stop in held]:
            self._release(min(starts), whole_tokens=False)
            return True
        doubtful = (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in self._stops))
        self._release(next(doubtful, len(held)) if self._stops else len(held))
        return False

    def finish(self, end_token: int | None = None) -> None:
        """No stop string can come any more."""
        self._hold_text(self._decoder.decode(b"", final=True))
        self._release(sum(len(piece.text) for piece in self._held))
        if end_token is not None:
            self.parts.append(Part(self._tokenizer.decode([end_token], special=True), "markup"))

    def text(self, *kinds: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind in kinds)

    def _hold_text(self, text: str) -> None:
        if text:
            self._held.append(_Piece(text))

    def _release(self, length: int, whole_tokens: bool = True) -> None:
        """Pass on the first `length` characters that are held."""
        while self._held and len(self._held[0].text) <= length:
            piece = self._held.popleft()
            length -= len(piece.text)
            self._write(piece)
        if length and not (whole_tokens and self._held[0].special):
            text = self._held[0].text
            if self._held[0].special not in self._tokenizer.controls:
                self._write(_Piece(text[:length]))
            self._held[0] = _Piece(text[length:])

    def _write(self, piece: _Piece) -> None:
        if self._splitter and piece.special:
            self.parts += self._splitter.add_special(piece.special)
        elif self._splitter:
            self.parts += self._splitter.add_text(piece.text)
        elif piece.special in self._tokenizer.controls:
            self.parts.append(Part(piece.special, "markup"))
        else:
            self.parts.append(Part(piece.text, "answer"))
