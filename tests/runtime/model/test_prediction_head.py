"""The multi-token prediction block of qwen35 files."""

import numpy as np
import pytest

from rowloom.runtime import Model
from rowloom.runtime.generation.drafting.estimates import StepCosts
from rowloom.runtime.model import drafts
from rowloom.runtime.model.drafts import HeadDrafter
from tiny_models import TOKENS, describe, write_model, write_talking_model

HELD = 40  # of TOKENS, in the context. The head takes the next ones.
DEPTHS = {"qwen35": 4, "qwen35moe": 3}
# The first logits that llama.cpp f5e6915 gives for each of three guesses.
PINNED = {
    "qwen35": [
        [2.857, -0.973, 2.094, 0.857, 0.652, -1.637],
        [0.584, 1.468, 0.148, 1.179, 0.69, -2.172],
        [-1.361, -0.362, 0.678, -0.715, 0.453, 1.441],
    ],
    "qwen35moe": [
        [-1.149, 1.145, -0.309, -0.35, 1.489, 0.599],
        [0.015, -0.459, 0.74, 2.098, 1.6, -0.715],
        [0.391, -0.767, 1.059, 0.654, 1.311, 1.64],
    ],
}


def with_head(case):
    return {"block_count": DEPTHS[case] + 1, "nextn_predict_layers": 1}


@pytest.fixture
def head_logits(monkeypatch):
    """The logits that a drafter has for the token after each of some texts."""
    monkeypatch.setattr(drafts, "guess_from_logits", lambda logits, text, sampler: logits)

    def ask(sequence, *texts):
        drafter = HeadDrafter(sequence._shared, sequence.vocabulary)
        return np.array([drafter.guess(sequence, text, sequence.length + 1, None) for text in texts])

    return ask


@pytest.mark.parametrize("case", DEPTHS)
def test_guesses_agree_with_llama_cpp(case, kernels, tmp_path, head_logits):
    texts, pinned = [TOKENS[: HELD + count] for count in (1, 2, 3)], np.array(PINNED[case])
    with Model.load(write_model(tmp_path / "model.gguf", case, with_head(case)), kernels, batch=18) as model:
        model.evaluate(TOKENS[:HELD])
        np.testing.assert_allclose(head_logits(model, *texts)[:, :6], pinned, rtol=0, atol=0.02)

        # After rejected guesses, in a fork, and when other drafters made the earlier guesses.
        model.rewind(HELD - 3)
        model.evaluate(TOKENS[HELD - 3 : HELD] + [7] * 9, 12)
        logits = head_logits(model.fork(HELD), texts[0] + [9, 9], texts[2])
        np.testing.assert_allclose(logits[1, :6], pinned[2], rtol=0, atol=0.02)


def test_a_head_with_its_own_embedding_and_output(kernels, tmp_path, head_logits):
    """The output's rows are reversed, and the head's norm undoes the change to the embedding."""
    tensors = describe("qwen35", with_head("qwen35"))[1]
    reversed_table = tensors["token_embd.weight"][::-1].copy()
    own = {"blk.4.nextn.shared_head_head.weight": reversed_table}
    doubled = {"blk.4.nextn.embed_tokens.weight": -2 * tensors["token_embd.weight"]}
    doubled["blk.4.nextn.enorm.weight"] = -tensors["blk.4.nextn.enorm.weight"]
    path = write_model(tmp_path / "model.gguf", "qwen35", with_head("qwen35"), tensors=own | doubled)
    with Model.load(path, kernels) as model:
        model.evaluate(TOKENS[:HELD])
        logits = head_logits(model, TOKENS[: HELD + 1])[0]
        np.testing.assert_allclose(logits[::-1][:6], PINNED["qwen35"][0], rtol=0, atol=0.02)


def test_it_drafts_by_default_and_changes_no_text(kernels, tmp_path, monkeypatch):
    record, guess, guesses = StepCosts.record, HeadDrafter.guess, []
    monkeypatch.setattr(StepCosts, "record", lambda self, size, seconds: record(self, size, 1000.0))
    monkeypatch.setattr(HeadDrafter, "guess", lambda *given: guesses.append(guess(*given)) or guesses[-1])
    path = write_talking_model(tmp_path / "model.gguf", case="qwen35", changes=with_head("qwen35"))
    with Model.load(path, kernels, draft=None) as plain, Model.load(path, kernels) as drafted:
        expected = list(plain.generate(TOKENS, 60, seed=1))
        assert not guesses and plain._shared.engine.head is None
        assert list(drafted.generate(TOKENS, 60, seed=1)) == expected
        assert len(guesses) > 20 and all(guesses)
        np.testing.assert_array_equal(drafted.logits(TOKENS), plain.logits(TOKENS))


@pytest.mark.parametrize("case", DEPTHS)
def test_loading_it_changes_no_bit_of_a_prompts_logits(case, kernels, tmp_path):
    path = write_model(tmp_path / "model.gguf", case, with_head(case))
    with Model.load(path, kernels, draft=None) as plain, Model.load(path, kernels) as drafted:
        np.testing.assert_array_equal(drafted.evaluate(TOKENS), plain.evaluate(TOKENS))


def test_a_file_may_count_a_head_that_it_lacks(kernels, tmp_path):
    counted = {f"qwen35.{key}": value for key, value in with_head("qwen35").items()}
    with (
        Model.load(write_model(tmp_path / "counted.gguf", "qwen35", metadata=counted), kernels) as model,
        Model.load(write_model(tmp_path / "plain.gguf", "qwen35"), kernels) as plain,
    ):
        np.testing.assert_array_equal(model.logits(TOKENS), plain.logits(TOKENS))
