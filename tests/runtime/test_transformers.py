"""Logits against Transformers', which decides where llama.cpp departs from a model."""

import numpy as np
import pytest

from rowloom.runtime import Model
from tiny_models import ORIGINAL, TOKENS, write_model

pytest.importorskip("transformers")
from transformers_models import transformers_logits, transformers_model  # noqa: E402

TOLERANCE = 0.01  # logits spread by 1


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama-biased", {}),
        ("smollm3", {}),
        ("mistral3", {}),
        ("gpt-oss", {}),
        ("gpt-oss", {"rope.scaling.yarn_truncate": False}),
        ("gemma4-small", {}),
        ("gemma4-experts", {}),
        ("qwen35", {}),
        ("qwen35moe", {}),
        ("lfm2", {}),
        ("qwen3", {"rope.scaling.yarn_attn_factor": 1.5}),
        ("phi3", {"attention.sliding_window": 8}),
    ],
)
def test_logits_agree(case, changes, kernels, tmp_path):
    expected = transformers_logits(transformers_model(case, changes), TOKENS)
    with Model.load(write_model(tmp_path / "model.gguf", case, changes), kernels) as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, rtol=0, atol=TOLERANCE)


def test_longrope_follows_the_length_of_the_sequence(kernels, tmp_path):
    changes = {ORIGINAL: 20}
    reference = transformers_model("phi3-long", changes)
    with Model.load(write_model(tmp_path / "model.gguf", "phi3-long", changes), kernels, batch=8) as model:
        # Up to the original length, across it, further on, and back under it.
        for start, end in [(0, 19), (19, 20), (20, 21), (21, 30), (10, 15), (0, 45)]:
            model.rewind(start)
            expected = transformers_logits(reference, TOKENS[:end])[start:]
            logits = model.evaluate(TOKENS[start:end], end - start)
            np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)
        model.rewind(17)
        assert model.room == 3
