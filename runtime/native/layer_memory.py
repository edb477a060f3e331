"""What layers remember of a sequence."""

from typing import Protocol


class LayerMemory(Protocol):
    """One sequence's KV cache or recurrent state, for one or more layers. Dropping it frees it."""

    @property
    def fixed_bytes(self) -> int:
        """About what a sequence that generates takes, whatever its length."""

    def prepare(self, position: int, tokens: int, continues: bool = False) -> int:
        """Get ready for a step over these positions, and return the address that its operators take.

        With `continues`, none of the tokens gets logits, so more of the same prompt is likely to follow.
        """

    def restorable(self, length: int) -> int:
        """The most positions, up to `length`, that it can go on from. The rest are evaluated again."""

    def rewind(self, length: int) -> None:
        """Go back to a restorable length. This also undoes a step that was prepared and never finished."""

    def checkpoint(self, length: int) -> None:
        """A prompt has just ended at `length`, so a later rewind is likely to come back to about here."""

    def fork(self) -> "LayerMemory":
        """A copy, which may share what neither of the two overwrites."""
