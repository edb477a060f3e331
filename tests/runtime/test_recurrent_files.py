"""The ways in which files of recurrent models are written."""

import numpy as np
import pytest

from rowloom.runtime import Model, RowloomError
from tiny_models import TOKENS, describe, write_model

# A stacked tensor, the tensors that it holds, and the axis along which it does.
STACKS = [
    ("attn_qkv_gate", ["attn_qkv", "attn_gate"], 0),
    ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 0),
    ("attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
    ("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
]


def logits(path, kernels):
    with Model.load(path, kernels, threads=1) as model:
        return model.logits(TOKENS)


@pytest.mark.parametrize("case", ["qwen35", "qwen35moe", "lfm2"])
def test_stacked_tensors_give_the_same_logits(case, kernels, tmp_path):
    own, changed = describe(case)[1], {}
    for block in (f"blk.{index}" for index in range(4)):
        for stacked, parts, axis in STACKS:
            names = [f"{block}.{part}.weight" for part in parts]
            if names[0] in own:
                changed |= dict.fromkeys(names)
                changed[f"{block}.{stacked}.weight"] = np.concatenate([own[name] for name in names], axis)
    assert changed
    stacked_logits = logits(write_model(tmp_path / "stacked.gguf", case, tensors=changed), kernels)
    np.testing.assert_array_equal(stacked_logits, logits(write_model(tmp_path / "plain.gguf", case), kernels))


def test_a_list_of_recurrent_layers_outranks_the_interval(kernels, tmp_path):
    listed = {
        "qwen35moe.attention.recurrent_layers": [True, False, True],
        "qwen35moe.full_attention_interval": 4,
    }
    found = logits(write_model(tmp_path / "listed.gguf", "qwen35moe", metadata=listed), kernels)
    np.testing.assert_array_equal(found, logits(write_model(tmp_path / "plain.gguf", "qwen35moe"), kernels))


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen35", "ssm.state_size", 48),
        ("qwen35", "ssm.state_size", 512),
        ("qwen35", "ssm.group_count", 3),
        ("qwen35", "ssm.inner_size", 256),
        ("qwen35", "ssm.conv_kernel", 9),
        ("qwen35", "nextn_predict_layers", 4),
        ("qwen35", "attention.recurrent_layers", [True]),
        *(
            ("qwen35", "rope.dimension_sections", sections)
            for sections in ([2, 2, 2, 2], [0, 0, 0, 0], [8], "all")
        ),
        ("lfm2", "shortconv.l_cache", 1),
        ("lfm2", "attention.causal", False),
    ],
)
def test_sizes_that_cannot_run_are_refused_by_name(case, key, value, kernels, tmp_path):
    with pytest.raises(RowloomError, match=key):
        logits(write_model(tmp_path / "model.gguf", case, metadata={f"{case}.{key}": value}), kernels)
