"""What recurrent layers remember, and how much a rewind has to evaluate again."""

import ctypes
import random

import numpy as np
import pytest

from rowloom.runtime import Model
from rowloom.runtime.model.context import Context
from rowloom.runtime.native import recurrent_state
from rowloom.runtime.native.recurrent_state import LOGGED_TOKENS, RecurrentLayout, RecurrentState
from rowloom.schedules.recurrent import sizes
from rowloom.schedules.tiles.division import FEW_TOKENS
from tiny_models import write_model


class Hashing:
    """A sequence whose recurrent operator is a hash of its tokens, so that any wrong state or row shows."""

    def __init__(self, context=None):
        layout = RecurrentLayout()
        layout.add_operator(2, 2)
        self.context = context or Context([RecurrentState(layout)])
        self.memory = self.context.memories[0]

    def step(self, new, continues=False, finish=True, run=True):
        """Returns how many of the sequence's tokens had to be evaluated again."""
        context = self.context
        context.restore(context.evaluated)
        position, text = context.evaluated, context.tokens + new
        ids = text[position:]
        address = ctypes.c_int64.from_address(context.begin_step(len(ids), continues)).value
        first, commit, source, written, log = (ctypes.c_int64 * 5).from_address(address)
        ring = (ctypes.c_int64 * LOGGED_TOKENS).from_address(log)
        assert (ctypes.c_int64.from_address(source).value if source else hash(())) == hash(
            tuple(text[:first])
        )
        assert [ring[at % LOGGED_TOKENS] for at in range(first, position)] == text[first:position]
        if run and commit > first:
            ctypes.c_int64.from_address(written).value = hash(tuple(text[:commit]))
        for at in range(position, len(text)) if run else ():
            ring[at % LOGGED_TOKENS] = text[at]
        if finish:
            context.end_step(ids)
        assert self.memory.state_count <= self.memory.layout.most_checkpoints + 3
        return len(ids) - len(new)

    def prompt(self, length, batch=512):
        for start in range(0, length, batch):
            self.step(fresh(min(batch, length - start)), continues=start + batch < length)
        self.context.checkpoint()

    def lost_by_rewinding(self, length):
        twin = self.context.fork(length)
        return length - twin.evaluated


def fresh(count, source=random.Random(0)):  # noqa: B008
    return source.choices(range(1 << 30), k=count)


@pytest.fixture(autouse=True)
def few_checkpoints(monkeypatch):
    """As with the largest models."""
    monkeypatch.setattr(recurrent_state, "CHECKPOINT_BYTES", 0)


def test_the_sizes_are_those_of_the_kernels():
    assert (LOGGED_TOKENS, recurrent_state.CHUNK) == (sizes.LOGGED_TOKENS, sizes.CHUNK)
    assert recurrent_state.FEW_TOKENS == FEW_TOKENS


@pytest.mark.parametrize("seed", range(20))
def test_any_steps_rewinds_forks_and_interrupts_find_the_right_state(seed):
    choose, sequences = random.Random(seed), [Hashing()]
    for _ in range(400):
        sequence, action = choose.choice(sequences), choose.random()
        length = len(sequence.context.tokens)
        back = max(0, length - choose.choice([0, 1, 3, 16, 17, 40, 60, 200]))
        if action < 0.7:
            new, finish = fresh(choose.choice([1, 1, 1, 2, 7, 16, 17, 20, 33, 70])), choose.random() < 0.9
            sequence.step(new, choose.random() < 0.3, finish, run=finish or choose.random() < 0.5)
            if finish and choose.random() < 0.2:
                sequence.context.checkpoint()
        elif action < 0.95:
            sequence.context.rewind(back)
        else:
            sequences = [*sequences[-2:], Hashing(sequence.context.fork(back))]


@pytest.mark.parametrize("seed", range(20))
def test_going_back_over_guesses_evaluates_nothing_again(seed):
    """Guesses come in one step, as the model checks them, or one by one, as a drafter makes them."""
    choose, sequence = random.Random(seed), Hashing()
    sequence.prompt(100 + seed)
    for _ in range(300):
        settled = len(sequence.context.tokens)
        guesses = choose.choice([0, 0, 1, 3, 14, 15])
        for _ in range(guesses * choose.randrange(2)):
            assert sequence.step(fresh(1)) == 0
        sequence.context.rewind(settled)
        assert sequence.step(fresh(1 + guesses)) == 0
        sequence.context.rewind(settled + 1 + choose.choice([0, guesses // 2, guesses]))


def test_the_last_turn_starts_near_a_checkpoint():
    sequence = Hashing()
    for prompt_length in (5000, 30, 3000, 8, 700):
        start = len(sequence.context.tokens)
        sequence.prompt(prompt_length)
        end = len(sequence.context.tokens)
        for _ in range(200):
            sequence.step(fresh(1))
        assert all(sequence.lost_by_rewinding(length) < 64 for length in (start, end - 5, end))


def test_a_long_prompt_keeps_a_checkpoint_before_its_last_batch():
    sequence = Hashing()
    sequence.prompt(8000)
    assert sequence.lost_by_rewinding(7800) == 7800 % 512
    assert sequence.lost_by_rewinding(7600) < 7600 / 2


@pytest.mark.parametrize("case", ["qwen35", "lfm2"])
def test_a_model_goes_on_from_any_position(case, kernels, tmp_path):
    tokens = random.Random(0).choices(range(300), k=200)
    with Model.load(write_model(tmp_path / "model.gguf", case), kernels, threads=1, batch=64) as model:
        expected = model.logits(tokens)
        model.rewind(0)
        model.evaluate(tokens[:130])
        for token in tokens[130:]:
            model.evaluate([token])
        for length in range(199, -1, -3):
            logits = model.fork(length).evaluate(tokens[length : length + 1])
            np.testing.assert_allclose(logits[0], expected[length], rtol=0, atol=5e-3)
