"""Neither guesses, nor other sequences, nor what the context held before may change a text."""

import random

import numpy as np
import pytest

from rowloom.codegen import build
from rowloom.runtime import Kernels, Model, RowloomError
from rowloom.runtime.generation import many
from rowloom.runtime.generation.drafting.estimates import StepCosts
from rowloom.runtime.generation.sampling import Sampler
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.four_bit_copy import four_bit_copy
from tiny_models import write_talking_model

SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 1.3, "top_k": 0, "top_p": 1, "min_p": 0},
    {"temperature": 0.2, "repeat_penalty": 1.2, "frequency_penalty": 0.1},
    {"temperature": 0.1, "stop": ["e", "Q"]},
]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(20, 400), k=length)


@pytest.fixture(scope="module")
def kernels():
    return Kernels.load(build("native", "F32,Q4_0"))


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen3moe", "qwen35"])
def path(request, tmp_path_factory):
    return write_talking_model(tmp_path_factory.mktemp("exact") / "model.gguf", case=request.param)


@pytest.fixture(autouse=True)
def free_guesses(monkeypatch):
    """As if time stood still, so that guessing does not depend on this machine's speed."""
    record = StepCosts.record
    monkeypatch.setattr(StepCosts, "record", lambda self, size, seconds: record(self, size, 1000.0))


@pytest.fixture
def seen_logits(monkeypatch):
    """The bits of the logits that each text was continued from. Tokens alone would hide small differences."""
    seen, sample = {}, Sampler.sample

    def spy(self, logits, history):
        assert seen.setdefault(tuple(history), logits.tobytes()) == logits.tobytes()
        return sample(self, logits, history)

    monkeypatch.setattr(Sampler, "sample", spy)
    return seen


@pytest.mark.parametrize("draft", ["lookup", "self", "model"])
def test_the_text_and_the_context_are_those_without_guesses(path, kernels, draft, seen_logits):
    def outcomes(draft):
        found, steps = [], 0
        with Model.load(path, kernels, threads=1, context=70, draft=draft) as model:
            # The second time, look-up knows the answers. The longer prompt runs into the context's end.
            for settings in SETTINGS * 2:
                for length in (5, 50):
                    answer = model.generate(prompt(length), 30, seed=7, **settings)
                    for _ in answer:
                        assert model.tokens == (prompt(length) + answer.tokens)[: model.length]
                    found.append((answer.text, answer.tokens, answer.ending, model.tokens))
                    steps += answer.steps
        return found, steps

    (plain, plain_steps), (guessed, steps) = outcomes(None), outcomes(path if draft == "model" else draft)
    assert guessed == plain
    assert {ending for _, _, ending, _ in plain} >= {"stop", "max_tokens", "context"}
    assert steps < plain_steps * (0.75 if draft == "lookup" else 0.4)


@pytest.mark.parametrize("draft", [None, "lookup", "self"])
def test_many_prompts_give_the_texts_of_each_alone(path, kernels, draft, seen_logits):
    start = prompt(70)
    prompts = [start[:shared] + prompt(own, own) for shared in (0, 10, 40, 70) for own in (1, 3, 20, 30, 60)]
    prompts += ["Hello there", start, start]
    with Model.load(path, kernels, threads=1, batch=64, draft=draft) as model:
        alone = ["".join(model.sequence().generate(each, 6, seed=3)) for each in prompts]
        assert ["".join(model.generate(each, 6, seed=3)) for each in prompts] == alone
        held = model.tokens
        assert model.generate_many(iter(prompts), 6, seed=3) == alone
        assert model.tokens == held


def test_many_prompts_share_steps_and_their_start(path, kernels, monkeypatch):
    with Model.load(path, kernels, threads=1, batch=64, draft=None) as model:
        sizes, run = [], model._shared.engine.plan.run

        def spy(pool, segments, logits):
            sizes.append(len(segments))
            return run(pool, segments, logits)

        monkeypatch.setattr(model._shared.engine.plan, "run", spy)
        prompts = [prompt(128) + prompt(20, seed) for seed in range(1, 41)]
        model.generate_many(prompts, 3, temperature=0)
        assert max(sizes) == 16 and len(sizes) <= 3 + 40 + 8
        sizes.clear()
        monkeypatch.setattr(many, "MAX_HELD_TOKENS", 300)
        model.generate_many(prompts, 3, temperature=0)
        assert max(sizes) == 8


def test_recurrent_states_limit_the_sequences_in_a_step(tmp_path, kernels, monkeypatch):
    with Model.load(write_talking_model(tmp_path / "model.gguf", case="qwen35"), kernels, threads=1) as model:
        prompts = [prompt(5, seed) for seed in range(8)]
        texts, scores = model.generate_many(prompts, 4, seed=1), model.score(prompt(20), prompts)
        sizes, run = [], model._shared.engine.plan.run

        def spy(pool, segments, logits):
            sizes.append(len(segments))
            return run(pool, segments, logits)

        monkeypatch.setattr(model._shared.engine.plan, "run", spy)
        monkeypatch.setattr(many, "MAX_STATE_BYTES", 3 * model.sequence_bytes)
        assert model.generate_many(prompts, 4, seed=1) == texts
        assert max(sizes) == 3
        assert model.score(prompt(20), prompts) == pytest.approx(scores, rel=1e-3)
        assert max(sizes) == 3


def test_answers_read_in_turns_and_around_other_calls(path, kernels, seen_logits):
    with Model.load(path, kernels, threads=1) as model:
        expected = [list(model.generate(prompt(30, seed), 40, seed=1)) for seed in (1, 2)]
        answers, found = [model.generate(prompt(30, seed), 40, seed=1) for seed in (1, 2)], [[], []]
        for turn in range(40):
            for pieces, answer in zip(found, answers, strict=True):
                pieces += filter(None, [next(answer, None)])
            if turn % 5 == 4:
                model.logits(prompt(9))
        assert found == expected


@pytest.mark.parametrize("draft", [None, "self"])
@pytest.mark.parametrize("read_to_the_end", [False, True])
def test_a_prompt_that_quotes_part_of_the_last_answer(path, kernels, draft, read_to_the_end, seen_logits):
    """How far the model had got with an answer that was left unread depends on its guesses."""
    with Model.load(path, kernels, threads=1, draft=draft) as model:
        answer = model.generate(prompt(30), 20, seed=1)
        while len(answer.tokens) < 8:
            next(answer)
        following = prompt(30) + answer.tokens[:8] + prompt(20, 1)
        if read_to_the_end:
            list(answer)
        assert list(model.generate(following, 3, seed=1)) == list(
            model.sequence().generate(following, 3, seed=1)
        )


def test_an_answer_survives_a_long_text_appended_between_two_pieces(path, kernels, seen_logits):
    """By then a window or a recurrent state has lost the place, and must compute its way back."""
    with Model.load(path, kernels, threads=1, batch=64) as model:
        expected = list(model.generate(prompt(30), 70, seed=1))
        for index, piece in enumerate(model.generate(prompt(30), 70, seed=1)):
            assert piece == expected[index]
            if index % 16 == 15 and model.length <= 100:
                model.evaluate(prompt(150), 0)


@pytest.mark.parametrize("draft", [None, "lookup", "self"])
def test_the_length_at_which_longrope_turns(tmp_path, kernels, draft, seen_logits):
    """There the whole context is evaluated again, which is for the model to do, and with no company."""
    path = write_talking_model(tmp_path / "model.gguf", case="phi3-long")
    prompts = [prompt(length, length) for length in (16, 15, 3, 9, 20)]
    with Model.load(path, kernels, threads=1, batch=20, draft=None) as model:
        expected = ["".join(model.generate(each, 24, seed=2)) for each in prompts]
    with Model.load(path, kernels, threads=1, batch=20, draft=draft) as model:
        assert ["".join(model.generate(each, 24, seed=2)) for each in prompts * 2] == expected * 2
        assert model.generate_many(prompts, 24, seed=2) == expected
        for _ in model.generate(prompts[2], 24, seed=2):
            model.rewind(0)


def test_scores_are_sums_of_log_probabilities(path, kernels, monkeypatch):
    with Model.load(path, kernels, threads=1) as model:
        monkeypatch.setattr(many, "LOGITS_AT_ONCE", 25 * model.vocabulary)
        start, endings = prompt(20), [prompt(length, length) for length in (1, 0, 60, 2, *range(3, 9))]
        expected = []
        for ending in [*endings, model.tokenize(" there", add_bos=False)]:
            logits = model.logits(start + ending)[len(start) - 1 : -1].astype(np.float64)
            chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
            expected.append(np.log(chances[range(len(ending)), ending]).sum())
        assert model.score(start, [*endings, " there"]) == pytest.approx(expected, rel=1e-3)


def test_the_copy_is_the_weights_in_four_bits(path, kernels):
    with GgufFile.open(path) as file:
        copy = four_bit_copy(file, kernels, 2)
        changed = [name for name, tensor in copy.tensors.items() if tensor.type.family == "Q4_0"]
        assert any(name.startswith("blk.0.attn_q") for name in changed)
        assert not any("norm" in name or "inp" in name for name in changed)
        for name in changed:
            exact, rough = (kernels.dequantize(each.tensors[name].matrix()) for each in (file, copy))
            assert np.linalg.norm(rough - exact) < 0.1 * np.linalg.norm(exact)
        with pytest.raises(RowloomError, match="under 8 bits already"):
            four_bit_copy(copy, kernels, 1)


def test_bad_requests(tmp_path, kernels):
    path, alien = write_talking_model(tmp_path / "a.gguf"), write_talking_model(tmp_path / "b.gguf", pre=None)
    with pytest.raises(RowloomError, match="another vocabulary"):
        Model.load(path, kernels, draft=alien)
    with Model.load(path, kernels, threads=1) as model:
        assert model.generate_many([], 5) == model.score("Hi", []) == []
        assert model.generate_many(["Hi"], 0) == [""]
        for call, cause in (
            (lambda: model.generate_many("Hi", 5), "a list"),
            (lambda: model.generate_many([20, 21], 5), "a list"),
            (lambda: model.generate_many(["Hi", ""], 5), "empty"),
            (lambda: model.score("Hi", "there"), "a list"),
            (lambda: model.score("Hi", [[10**6]]), "no token"),
            (lambda: model.score("Hi", [[20] * 300]), "too many"),
        ):
            with pytest.raises(RowloomError, match=cause):
                call()
