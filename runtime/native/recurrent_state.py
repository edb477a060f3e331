"""The memory of recurrent layers: a few states, and a log of the last tokens' inputs.

A state cannot be run backwards, and a copy for each position would cost as much as the layer itself. So a
step of few tokens leaves the state after its first token, which is no guess, and the next step replays those
that were kept from the log. Going back over guesses then changes nothing but a number. Two older states reach
REWIND_MARGIN tokens back through the same log. Beyond that, tokens are evaluated again from a checkpoint.
"""

import ctypes
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.memory import CACHE_LINE, HUGE_PAGE, reserve
from rowloom.runtime.native.abi import FEW_TOKENS

CHUNK = 16  # a step of more than FEW_TOKENS can leave a state only at multiples of this
REWIND_MARGIN = 16  # tokens before the end to which a sequence can go back with nothing to evaluate again
# A prompt's state lags by up to a chunk and the margin, and serves for another margin. The C has it too.
LOGGED_TOKENS = CHUNK + 2 * REWIND_MARGIN

CHECKPOINT_BYTES = 200 << 20
LEAST_CHECKPOINTS = 3  # the last prompt's start and end, and one more
MOST_CHECKPOINTS = 32


class RecurrentLayout:
    """Where each recurrent operator of a model has its part of a state and of the log."""

    def __init__(self) -> None:
        self.state_bytes = self.log_bytes = 0

    def add_operator(self, state_floats: int, logged_floats: int) -> tuple[int, int]:
        """The offsets of its state and of its log, which keeps `logged_floats` of each token."""
        offsets = self.state_bytes, self.log_bytes
        self.state_bytes += _in_whole_lines(4 * state_floats)
        self.log_bytes += _in_whole_lines(4 * logged_floats * LOGGED_TOKENS)
        return offsets

    @property
    def most_checkpoints(self) -> int:
        return min(max(CHECKPOINT_BYTES // self.state_bytes, LEAST_CHECKPOINTS), MOST_CHECKPOINTS)


@dataclass(eq=False)
class _State:
    position: int
    memory: NDArray[np.uint8] | None = None  # None stands for the zeros at position 0
    address: int = 0
    shared: bool = False  # with a fork, so that it is never overwritten
    # Where the step that writes it began, until another follows. A rewind to there may mean it never ran.
    unsure_until: int = -1


class RecurrentState:
    """One sequence's states. It holds at most its checkpoints and three more."""

    def __init__(self, layout: RecurrentLayout) -> None:
        self.layout = layout
        self._states = [_State(0, shared=True)]  # by position
        self._source = self._states[0]  # of the last step, which may have dropped it from the list
        self._spare: list[_State] = []  # dropped, with memory to use again: fresh pages cost more than a step
        self._checkpoints: list[_State] = []
        self._prompt_start: _State | None = None
        self._in_prompt = False
        self._log = _reserve(layout.log_bytes)
        self._log_address = self._log.ctypes.data
        self._logged_from = 0  # the log holds all tokens from here to the end
        self._step = (ctypes.c_int64 * 5)()  # a recurrent_memory of templates/recurrent/history.h.j2

    @property
    def state_count(self) -> int:
        return len(self._states) - 1 + len(self._spare)

    @property
    def fixed_bytes(self) -> int:
        """Three current states, the checkpoint at the end of the prompt, and the log."""
        return 4 * self.layout.state_bytes + self.layout.log_bytes

    def prepare(self, position: int, tokens: int, continues: bool = False) -> int:
        source, end, is_prompt = self._states[-1], position + tokens, tokens > FEW_TOKENS
        self._source, source.unsure_until = source, -1
        commit = position + 1
        if is_prompt:
            # Chat templates often change a prompt's last tokens once it has its answer, so its state stops
            # short of them. Between two batches, though, the same step may have to start again.
            between_batches = continues and end % CHUNK == 0
            commit = end if between_batches else (end - REWIND_MARGIN - 1) // CHUNK * CHUNK
        newest = _State(commit, unsure_until=position) if commit > source.position else source
        if is_prompt:
            if not self._in_prompt:
                self._prompt_start = source
            self._add_checkpoints([source, newest], end)
        self._in_prompt = is_prompt and continues
        self._logged_from = max(self._logged_from, end - LOGGED_TOKENS)
        if newest is not source:
            self._add_state(newest, end)
        self._step[:] = [source.position, newest.position, source.address, newest.address, self._log_address]
        return ctypes.addressof(self._step)

    def restorable(self, length: int) -> int:
        position = self._states_up_to(length)[-1].position
        return length if position >= self._logged_from else position

    def rewind(self, length: int) -> None:
        self._keep(self._states_up_to(length))
        self._checkpoints = [state for state in self._checkpoints if state in self._states]
        if self._prompt_start not in self._states:
            self._prompt_start = None
        self._logged_from = min(self._logged_from, length)
        self._in_prompt = False

    def checkpoint(self, length: int) -> None:
        """A prompt of few tokens looked like guesses. The state from before its start is still there."""
        earlier = [state for state in self._states if state.position <= length - REWIND_MARGIN]
        if earlier and not self._in_prompt:
            self._add_checkpoints(earlier[-1:], length)

    def fork(self) -> "RecurrentState":
        for state in self._states:
            state.shared = True
        twin = RecurrentState(self.layout)
        twin._states, twin._checkpoints = self._states.copy(), self._checkpoints.copy()
        twin._prompt_start, twin._logged_from = self._prompt_start, self._logged_from
        twin._log[:] = self._log
        return twin

    def logged(self, log_offset: int, width: int, position: int) -> NDArray[np.float32] | None:
        """What an operator logged of a token that the sequence holds, unless that is too long ago."""
        if position < self._logged_from:
            return None
        return self._log[log_offset:].view(np.float32)[position % LOGGED_TOKENS * width :][:width]

    def _states_up_to(self, length: int) -> list[_State]:
        return [state for state in self._states if state.position <= length and state.unsure_until < length]

    def _add_state(self, state: _State, end: int) -> None:
        """Drop the states that no rewind needs, and give the new one the memory of one of them."""
        states = [*self._states, state]
        # The last state up to the margin serves rewinds into it, until the one after it can take over.
        oldest = len(states) - 1
        while oldest and states[oldest].position > end - REWIND_MARGIN:
            oldest -= 1
        needed = {states[0], *states[oldest : oldest + 2], *self._checkpoints}
        self._keep([each for each in self._states if each in needed])
        if self._spare:  # the last is the step's source if that can go, so that it is updated in place
            spare = self._spare.pop()
            state.memory, state.address = spare.memory, spare.address
        else:
            state.memory = _reserve(self.layout.state_bytes)
            state.address = state.memory.ctypes.data
        self._states.append(state)

    def _keep(self, states: list[_State]) -> None:
        dropped = [state for state in self._states if state not in states and not state.shared]
        self._states = states
        self._spare += dropped

    def _add_checkpoints(self, states: list[_State], end: int) -> None:
        kept = [state for state in {*self._checkpoints, *states} if state.position]
        kept.sort(key=lambda state: state.position)

        def loss(index: int) -> float:
            """The gap that dropping one would leave, for its distance from the end."""
            before = kept[index - 1].position if index else 0
            return (kept[index + 1].position - before) / (end - before)

        while len(kept) > self.layout.most_checkpoints:
            del kept[min((i for i in range(len(kept) - 1) if kept[i] is not self._prompt_start), key=loss)]
        self._checkpoints = kept


def _in_whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE


def _reserve(size: int) -> NDArray[np.uint8]:
    large = size >= HUGE_PAGE
    return reserve(size, "the state of recurrent layers", "use fewer sequences", large, aligned=large)
