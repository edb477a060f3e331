"""How many tokens are guessed, on a model with a clock of its own."""

import random
import string
from types import SimpleNamespace

import pytest

from rowloom.runtime.generation.drafting import lookup, speculation
from rowloom.runtime.generation.drafting.drafter import Guess
from rowloom.runtime.generation.loop import complete
from rowloom.runtime.generation.sampling import Sampling
from tiny_text import CORPUS, Reciter

NOISE = "".join(random.Random(0).choices(string.ascii_uppercase + string.digits, k=1500))


@pytest.fixture
def speedup(monkeypatch):
    def speedup(script, cost, prompt="Go", skill=None, draft_cost=0.1):
        """Over a step for each token. With `skill`, a drafter is right at that share of the positions."""

        class Drafter:
            def guess(self, sequence, text, settled, sampler):
                model.seconds += draft_cost
                right = random.Random(len(text)).random() < skill
                return Guess(model._text[len(text)] if right else 20, 0.7)

        drafting = speculation.Speculation(True, None if skill is None else Drafter)
        model = Reciter(script, context=4000, speculation=drafting, cost=cost)
        monkeypatch.setattr(speculation, "time", SimpleNamespace(perf_counter=lambda: model.seconds))
        answer = complete(model, prompt, Sampling(0))
        assert "".join(answer) == script
        return answer.decoded_tokens / model.seconds

    return speedup


def linear(slope):
    return lambda tokens: 1 + slope * (tokens - 1)


def test_a_copy_of_the_prompt_takes_long_steps(speedup):
    assert speedup(NOISE, linear(0.05), prompt=NOISE) > 8


def test_steps_stay_below_a_jump_in_their_cost(speedup):
    assert (
        speedup(NOISE, lambda tokens: 1 + tokens // 5, skill=0.8, draft_cost=0) > 2.6
    )  # 2.95 with 4, 2.1 with 9


@pytest.mark.parametrize("slope", [0.05, 0.3, 1.0])
def test_unpredictable_text_loses_next_to_nothing(speedup, slope):
    assert speedup(NOISE, linear(slope)) > 0.98


def test_experts_that_each_token_reads_anew_lose_next_to_nothing(speedup):
    words = random.Random(0).choices(CORPUS.split()[:12], k=500)
    assert speedup(" ".join(words), linear(1.0)) > 0.98


def test_a_good_drafter_is_used_and_a_bad_or_slow_one_is_dropped(speedup):
    assert speedup(NOISE, linear(0.03), skill=0.8) > 2  # 2.2 at the best fixed count
    assert speedup(NOISE, linear(0.03), skill=0.05) > 0.97
    assert speedup(NOISE, linear(0.03), skill=0.8, draft_cost=1.5) > 0.97


def test_drift_and_pauses_do_not_end_the_guessing(speedup):
    generator, steps = random.Random(1), []

    def cost(tokens):
        steps.append(tokens)
        pause = 30 * (len(steps) % 17 == 2)
        return linear(0.03)(tokens) * (1 + len(steps) // 20 % 2) * generator.uniform(0.9, 1.1) + pause

    speedup(NOISE, cost, skill=0.8)
    assert len(NOISE) / len(steps) > 2.5


def test_the_table_forgets_its_oldest_runs(monkeypatch):
    monkeypatch.setattr(lookup, "MAX_ENTRIES", 600)
    table, text = lookup.NgramTable(), list(range(1000))
    table.learn(text, 0, len(text))
    assert table.guess(text[:100]) is None and table.guess(text[:950]).token == 950
