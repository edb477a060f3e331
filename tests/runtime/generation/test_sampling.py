import itertools
import math

import numpy as np
import pytest

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampler, Sampling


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
    tokens, weights = Sampler(settings).candidates(logits)
    found = dict(zip(tokens.tolist(), (weights / weights.sum()).tolist(), strict=True))
    assert found == pytest.approx(textbook_distribution(logits, settings), rel=1e-4)


def test_draws_follow_the_probabilities_and_the_seed():
    def draws(seed, count):
        sampler = Sampler(Sampling(1, 0, 1, 0, seed=seed))
        return [sampler.sample(logits) for _ in range(count)]

    logits = np.full(1500, -np.inf, np.float32)
    logits[[1, 511, 1499]] = np.log([0.6, 0.3, 0.1])
    tokens, counts = np.unique(draws(1, 3000), return_counts=True)
    assert tokens.tolist() == [1, 511, 1499]
    assert counts / 3000 == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert draws(1, 50) == draws(1, 50) != draws(2, 50)


@pytest.mark.parametrize("logits", [[3, 2, 1], [-2, -3, -5]])
@pytest.mark.parametrize(("span", "expected"), [(0, 0), (1, 0), (2, 1), (-1, 1)])
def test_the_penalty_lowers_recent_tokens_of_either_sign(logits, span, expected):
    given = np.array(logits, np.float32)
    assert Sampler(Sampling(0, repeat_penalty=2, repeat_last_n=span)).sample(given, [0, 0, 2]) == expected
    assert given.tolist() == logits


def test_a_tiny_temperature_is_greedy():
    assert Sampler(Sampling(1e-320)).sample(np.array([1, 1.01, 0], np.float32)) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    with pytest.raises(RowloomError, match="not finite"):
        Sampler(Sampling()).sample(np.array([1, bad, 2], np.float32))


@pytest.mark.parametrize(
    "setting", [{"temperature": math.nan}, {"top_k": -1}, {"top_p": 95}, {"repeat_penalty": 0}, {"seed": -2}]
)
def test_refuses_a_setting_out_of_range(setting):
    with pytest.raises(RowloomError, match=next(iter(setting))):
        Sampling(**setting)
