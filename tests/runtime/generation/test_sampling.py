import itertools
import math
from collections import Counter

import numpy as np
import pytest

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampler, Sampling, default_sampling
from rowloom.runtime.gguf.file import GgufFile


def textbook_distribution(logits, settings):
    ranked = sorted(enumerate(logits.tolist()), key=lambda pair: -pair[1])[: settings.top_k or None]
    odds = [math.exp(logit - ranked[0][1]) for _, logit in ranked]
    before = itertools.accumulate(odds, initial=0)
    enough = settings.top_p * sum(odds)
    kept = {
        token: own ** (1 / settings.temperature)
        for (token, _), own, earlier in zip(ranked, odds, before, strict=False)
        if earlier == 0 or ((earlier < enough or settings.top_p == 1) and own >= settings.min_p)
    }
    total = sum(kept.values())
    return {token: weight / total for token, weight in kept.items()}


@pytest.mark.parametrize("size", [30, 5001])
@pytest.mark.parametrize("top_k", [0, 1, 40, 3000])
@pytest.mark.parametrize(("top_p", "min_p"), [(1, 0), (0.9, 0), (0, 0), (1, 0.05), (0.5, 0.01), (0.95, 1)])
def test_filters_match_their_definitions(size, top_k, top_p, min_p):
    logits = np.random.default_rng(size).normal(0, 3, size).astype(np.float32)
    logits[-1] = logits.max() - 0.1
    settings = Sampling(0.7, top_k, top_p, min_p)
    assert set(Sampler(settings).candidates(logits).tolist()) == set(textbook_distribution(logits, settings))


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_probabilities(varying):
    logits = np.full(1500, -np.inf, np.float32)
    logits[[1, 2, 3, 511, 1499]] = np.log([0.4, 0.25, 0.2, 0.14, 0.01])
    cases = [(n, 5) if varying == "seed" else (5, n) for n in range(4000)]
    draws = [Sampler(Sampling(0.7, seed=seed)).sample(logits, range(position)) for seed, position in cases]
    found = {token: count / len(draws) for token, count in Counter(draws).items()}
    assert found == pytest.approx(textbook_distribution(logits, Sampling(0.7)), abs=0.025)
    repeats = np.mean([first == second for first, second in itertools.pairwise(draws)])
    assert repeats == pytest.approx(sum(share**2 for share in found.values()), abs=0.025)


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    def draws(seed, positions, logits):
        sampler = Sampler(Sampling(1, 0, 1, 0, seed=seed))
        return {position: sampler.sample(logits, range(position)) for position in positions}

    logits = np.zeros(50, np.float32)
    usual = draws(1, range(40), logits)
    assert usual == draws(1, range(39, -1, -1), logits) != draws(2, range(40), logits)
    # Taking away tokens that did not win changes nothing.
    logits[list(set(range(50)) - set(usual.values()))] = -np.inf
    assert usual == draws(1, range(40), logits)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_the_margin_is_how_far_the_winner_can_fall(temperature):
    sampler, logits = Sampler(Sampling(temperature, 0, 1, 0, seed=3)), np.linspace(0, 1, 9, dtype=np.float32)
    token, margin = sampler.sample_with_margin(logits, [0])
    winners = [
        sampler.sample(logits - fall * margin * (np.arange(9) == token), [0]) for fall in (0, 0.99, 1.01)
    ]
    assert winners[0] == winners[1] == token != winners[2]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"presence_penalty": 0.4}, 0), ({"presence_penalty": 1.1}, 2), ({"frequency_penalty": 0.4}, 1)],
)
def test_presence_counts_once_and_frequency_each_time(settings, expected):
    assert Sampler(Sampling(0, **settings)).sample(np.array([3, 2.8, 2], np.float32), [0, 1, 0]) == expected


def test_a_suppressed_token_is_never_drawn():
    assert Sampler(Sampling(0), suppressed=[0]).sample(np.array([3, 2, 1], np.float32)) == 1


def test_a_file_sets_the_defaults_that_make_sense():
    keys = {
        "top_k": -1,
        "temp": 0.5,
        "top_p": 95.0,
        "min_p": "high",
        "penalty_repeat": 1.25,
        "penalty_last_n": 8,
    }
    file = GgufFile(["m.gguf"], {f"general.sampling.{key}": value for key, value in keys.items()}, {})
    assert default_sampling(file) == Sampling(temperature=0.5, top_k=0, repeat_penalty=1.25, repeat_last_n=8)


@pytest.mark.parametrize("logits", [[3, 2, 1], [-2, -3, -5]])
@pytest.mark.parametrize(("span", "expected"), [(0, 0), (1, 0), (2, 1), (-1, 1)])
def test_the_penalty_lowers_recent_tokens_of_either_sign(logits, span, expected):
    given = np.array(logits, np.float32)
    assert Sampler(Sampling(0, repeat_penalty=2, repeat_last_n=span)).sample(given, [0, 0, 2]) == expected
    assert given.tolist() == logits


def test_a_tiny_temperature_is_greedy():
    assert Sampler(Sampling(1e-320)).sample(np.array([1, 1.01, 0], np.float32)) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("size", [3, 5001])
def test_logits_that_are_not_finite_are_an_error(bad, size):
    logits = np.arange(size, dtype=np.float32)
    logits[1] = bad
    with pytest.raises(RowloomError, match="not finite"):
        Sampler(Sampling()).sample(logits)


@pytest.mark.parametrize(
    "setting", [{"temperature": math.nan}, {"top_k": -1}, {"top_p": 95}, {"repeat_penalty": 0}, {"seed": -2}]
)
def test_refuses_a_setting_out_of_range(setting):
    with pytest.raises(RowloomError, match=next(iter(setting))):
        Sampling(**setting)


def test_a_drafter_may_lack_a_suppressed_token():
    sampler = Sampler(Sampling(temperature=0), suppressed=[2, 7])
    assert sampler.sample_with_margin(np.array([0, 1, 5], np.float32), []) == (1, 1.0)
