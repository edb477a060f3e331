"""One sequence's tokens, and what the layers remember of them."""

import ctypes
from collections.abc import Sequence

from rowloom.runtime.native.layer_memory import LayerMemory


class Context:
    """The memories may lag behind the tokens. The next step then evaluates the missing ones first."""

    def __init__(self, memories: Sequence[LayerMemory]) -> None:
        self.tokens: list[int] = []
        self.evaluated = 0  # tokens that the memories hold
        self.turned = False  # they were evaluated as part of a sequence past the graph's turning length
        self.memories = memories
        self._in_step = False
        self._table = (ctypes.c_void_p * len(memories))()
        self._address = ctypes.addressof(self._table)

    def rewind(self, length: int) -> None:
        self.restore(length)
        del self.tokens[length:]

    def replace_tokens(self, tokens: list[int]) -> None:
        if tokens != self.tokens:
            shorter = min(len(tokens), len(self.tokens))
            self.restore(next((i for i in range(shorter) if tokens[i] != self.tokens[i]), shorter))
            self.tokens = tokens

    def restore(self, length: int) -> None:
        """Take the memories back to at most `length` tokens, and out of any step that was interrupted."""
        if length >= self.evaluated and not self._in_step:
            return
        length = min(length, self.evaluated)
        while (reached := min((each.restorable(length) for each in self.memories), default=length)) < length:
            length = reached
        self.evaluated, self._in_step = length, True
        for memory in self.memories:
            memory.rewind(length)
        self._in_step = False

    def fork(self, length: int) -> "Context":
        self.restore(self.evaluated)
        twin = Context([memory.fork() for memory in self.memories])
        twin.tokens, twin.evaluated, twin.turned = self.tokens[:length], self.evaluated, self.turned
        twin.restore(length)
        return twin

    def begin_step(self, count: int, continues: bool) -> int:
        """Make room for that many tokens, and return the address of the table of memories."""
        self._in_step = True
        self._table[:] = [memory.prepare(self.evaluated, count, continues) for memory in self.memories]
        return self._address

    def end_step(self, ids: Sequence[int]) -> None:
        self.tokens += ids[len(self.tokens) - self.evaluated :]
        self.evaluated += len(ids)
        self._in_step = False

    def checkpoint(self) -> None:
        for memory in self.memories:
            memory.checkpoint(self.evaluated)
