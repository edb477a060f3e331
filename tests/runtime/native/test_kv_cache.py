"""Which pages a sequence holds, shares and frees."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowloom.runtime.native.kv_cache import MOST_CHECKPOINTS, REWIND_MARGIN, KvCache, KvLayout

PAGE = 16


class TokenPages:
    """Stands in for the library. A page holds one int32 for each position of each layer."""

    def rowloom_kv_page_positions(self):
        return PAGE

    def rowloom_kv_page_size(self, kv_heads, head_size):
        return 4 * PAGE

    def rowloom_kv_page_copy(self, kv_heads, head_size, source, to, positions):
        ctypes.memmove(to, source, 4 * positions)


class Sequence:
    """Writes its tokens where attention would, and checks all that attention would read."""

    def __init__(self, cache, tokens=()):
        self.cache, self.tokens = cache, list(tokens)

    @classmethod
    def empty(cls, window):
        layout = KvLayout(TokenPages(), window)
        for name in ("first", "second"):
            layout.add_layer(name, 1, 16)
        assert layout.offset_of("second", 1, 16) == 4 * PAGE
        return cls(KvCache(layout))

    def append(self, tokens):
        start, window = len(self.tokens), self.cache.layout.window
        table = self.cache.prepare(start, len(tokens))
        self.tokens += tokens
        for position in range(max(0, start - window + 1) if window else 0, len(self.tokens)):
            page = ctypes.c_size_t.from_address(table + 8 * (position // PAGE)).value
            assert page
            slot = ctypes.c_int32.from_address(page + 4 * (PAGE + position % PAGE))
            if position >= start:
                slot.value = self.tokens[position]
            assert slot.value == self.tokens[position]

    def rewind(self, length):
        kept = self.cache.restorable(length)
        assert kept <= length
        self.cache.rewind(kept)
        del self.tokens[kept:]
        return kept


ACTIONS = st.tuples(
    st.sampled_from(["append", "append", "rewind", "fork", "checkpoint"]),
    st.integers(0, 9),
    st.integers(1, 90),
)


@given(st.sampled_from([0, 1, 16, 40]), st.lists(ACTIONS, min_size=10, max_size=30))
def test_every_sequence_reads_its_own_tokens(window, actions):
    sequences, rng = [Sequence.empty(window)], np.random.default_rng(0)
    for action, which, count in actions:
        sequence = sequences[which % len(sequences)]
        if action == "append":
            sequence.append(rng.integers(1, 1 << 30, count).tolist())
        elif action == "rewind":
            sequence.rewind(max(0, len(sequence.tokens) - count))
        elif action == "fork":
            sequences.append(Sequence(sequence.cache.fork(), sequence.tokens))
        else:
            sequence.cache.checkpoint(len(sequence.tokens))
    for sequence in sequences:
        sequence.append([1])


@pytest.mark.parametrize("window", [1, 40])
def test_a_window_holds_little_more_than_itself_and_can_go_back_over_guesses(window):
    sequence = Sequence.empty(window)
    for _ in range(300):
        sequence.append([7] * 5)
        assert sequence.cache.page_count * PAGE < window + REWIND_MARGIN + 5 + 2 * PAGE
        earliest = max(0, len(sequence.tokens) - 5 - REWIND_MARGIN)
        assert sequence.cache.restorable(earliest) == earliest
    assert sequence.rewind(700) == 0 or window == 1


def test_the_last_checkpoints_stay_restorable():
    sequence, turns = Sequence.empty(40), []
    for _ in range(MOST_CHECKPOINTS + 1):
        sequence.append([1] * 301)
        turns.append(len(sequence.tokens))
        sequence.cache.checkpoint(turns[-1])
        for _ in range(30):
            sequence.append([2] * 10)
    assert sequence.cache.restorable(turns[0]) == 0
    assert turns[-1] <= sequence.cache.restorable(turns[-1] + 100) < turns[-1] + 100
    for turn in reversed(turns[1:]):
        assert sequence.rewind(turn - 3) == turn - 3
        sequence.append([3])


def test_a_fork_shares_whole_pages_and_a_rewind_frees_them():
    sequence = Sequence.empty(0)
    sequence.append([1] * (3 * PAGE + 2))
    caches = sequence.cache, sequence.cache.fork()
    own, other = ((ctypes.c_size_t * 4).from_address(cache.prepare(3 * PAGE + 2, 1)) for cache in caches)
    assert own[:3] == other[:3] and own[3] != other[3]
    sequence.rewind(5)
    assert [cache.page_count for cache in caches] == [1, 4]
