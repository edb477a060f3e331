import re

import gguf
import numpy as np
import pytest

from llama_logits import llama_logits
from rowloom.codegen import build
from rowloom.codegen.library.cpu import this_cpu
from rowloom.runtime import Kernels, Model
from rowloom.runtime.architectures import ARCHITECTURES
from rowloom.schedules.targets import TARGETS
from tiny_models import CASES, CONTEXT, TOKENS, describe, write_model

PROMPT = 30
TOLERANCE = 0.04  # logits spread by 1; llama.cpp rounds its attention to float16

# The first logits that llama.cpp b9222 gives for the last of TOKENS.
PINNED = {
    "llama": [0.28, -0.916, -0.402, 0.416, -1.19, -1.671, -0.713, -0.128],
    "llama-3": [-0.018, 2.888, 0.008, 0.01, 0.445, -0.075, -0.039, 0.897],
    "llama-linear": [0.037, -0.301, -0.405, -0.627, -0.583, -0.981, -0.413, -0.522],
    "llama-yarn": [-0.187, 1.841, 0.013, -0.671, -1.898, 0.327, -0.568, 0.414],
    "llama-odd": [0.727, -0.676, -0.413, -0.317, 0.211, -1.236, 0.749, 0.487],
    "llama-biased": [-0.606, 2.028, 0.55, 1.748, -1.792, -0.897, -0.169, -0.593],
    "smollm3": [1.393, 1.783, 0.882, 0.218, 1.419, -1.506, -0.786, 1.269],
    "mistral3": [0.84, -0.046, 0.154, 0.673, -1.524, -2.281, -1.322, 0.733],
    "gpt-oss": [-1.55, -0.107, 0.336, 0.572, -1.359, -1.308, -1.368, -0.414],
    "gemma4-small": [1.217, -0.251, 1.512, -0.728, 1.122, -2.199, -1.667, -1.848],
    "gemma4-experts": [-1.855, -0.732, 0.467, -0.79, 0.946, -0.246, -1.059, 0.353],
    "mixtral": [1.556, 0.633, 1.079, 0.14, -0.583, -0.169, -1.242, 1.138],
    "qwen2": [-0.514, 0.278, 0.15, -1.424, -0.109, -0.692, -0.576, -0.806],
    "qwen3": [0.508, -0.566, -1.908, 0.379, -0.176, 0.728, 0.451, 0.32],
    "qwen3moe": [-0.069, 0.613, 0.733, 0.17, -0.316, -0.213, -1.174, -1.185],
    "gemma3": [-0.392, 0.006, 1.113, -0.796, -0.182, 0.767, -0.689, 0.747],
    "gemma3-capped": [-0.708, 0.222, 0.788, -0.293, 0.259, 1.511, -0.326, 0.444],
    "gemma3-27b": [-0.311, -2.091, 0.114, 0.879, 1.637, 0.37, -0.721, -1.124],
    "qwen35": [1.747, 0.427, 0.594, 0.541, -0.549, -1.188, 0.117, -0.145],
    "qwen35moe": [0.388, 0.697, -0.545, -0.1, 0.52, -1.124, 0.439, -1.136],
    "lfm2": [-1.084, 0.053, 0.442, -1.425, -0.526, 1.112, 1.142, 0.621],
    "phi3": [0.699, -0.591, -0.104, 0.487, -1.219, -1.727, -1.272, -0.501],
    "phi3-long": [1.084, 1.122, -0.775, 0.903, -0.475, 0.358, -1.124, 1.208],
    "phi3-short": [0.838, 1.978, 0.877, 1.994, -0.006, -0.233, -0.827, 0.926],
}


def prompt_then_tokens(model):
    model.rewind(0)
    parts = [TOKENS[:PROMPT], *([token] for token in TOKENS[PROMPT:])]
    return np.concatenate([model.evaluate(part, len(part)) for part in parts])


def rewound_beside_another(model):
    """The logits after the prompt, from a fork that shares its steps with another sequence."""
    model.logits(TOKENS[:PROMPT] + TOKENS * 4)
    fork, other = model.fork(PROMPT - 3), model.sequence()
    rest = TOKENS[PROMPT - 3 :]
    return model.evaluate_many([(other, TOKENS[::-1], 2), (fork, rest, len(TOKENS) - PROMPT)])[1]


def test_every_architecture_has_a_case():
    assert {architecture for architecture, *_ in CASES.values()} == ARCHITECTURES.keys()


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_llama_cpp(case, kernels, tmp_path):
    path = write_model(tmp_path / "model.gguf", case)
    expected = llama_logits(path, TOKENS, CONTEXT, PROMPT)
    with Model.load(path, kernels, threads=2) as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose(prompt_then_tokens(model), expected, rtol=0, atol=TOLERANCE)
        np.testing.assert_allclose(rewound_beside_another(model), expected[PROMPT:], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("case", CASES)
def test_logits_agree_with_pinned_ones(case, kernels, tmp_path):
    with Model.load(write_model(tmp_path / "model.gguf", case), kernels, threads=2, batch=16) as model:
        assert_pinned(model, case)


def assert_pinned(model, case):
    for run in (
        lambda m: m.evaluate(TOKENS),
        lambda m: m.logits(TOKENS),
        prompt_then_tokens,
        rewound_beside_another,
    ):
        np.testing.assert_allclose(run(model)[-1, :8], PINNED[case], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    "case",
    ["qwen3moe", "mistral3", "gpt-oss", "gemma4-small", "gemma4-experts", "qwen35", "qwen35moe", "lfm2"],
)
def test_every_target_of_this_cpu_gives_the_pinned_logits(case, target, tmp_path):
    if not this_cpu().runs(TARGETS[target]):
        pytest.skip(f"this CPU does not run {target}")
    with Model.load(write_model(tmp_path / "model.gguf", case), Kernels.load(build(target, "F32"))) as model:
        assert_pinned(model, case)


def quantised(case):
    """A case's matrices in a mix of types, and the float32 values that those stand for."""
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "BF16", "Q5_0", "F16")]
    tensors = describe(case, {"vocab_size": 320})[1]
    matrices = [
        name
        for name, values in tensors.items()
        if values.ndim > 1 and not re.search("gate_inp|bias|conv", name)
    ]
    stored, values = {}, {}
    for index, name in enumerate(matrices):
        kind = kinds[index % len(kinds)]
        data = gguf.quantize(tensors[name], kind)
        stored[name] = (kind.value, tensors[name].shape[::-1], data.tobytes())
        values[name] = gguf.dequantize(data, kind)
    return stored, values


@pytest.mark.parametrize("repack", [True, False])
@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3moe", "phi3", "gpt-oss", "gemma4-experts", "lfm2"])
def test_mixed_types_give_the_logits_of_their_values(case, repack, kernels, tmp_path):
    results = []
    for name, tensors in zip(("mixed", "plain"), quantised(case), strict=True):
        path = write_model(tmp_path / f"{name}.gguf", case, {"vocab_size": 320}, tensors=tensors)
        with Model.load(path, kernels, repack=repack) as model:
            results.append(prompt_then_tokens(model))
    # Rounded activations can tip a router's close call, which changes a whole row.
    assert np.quantile(np.abs(results[0] - results[1]).mean(axis=1), 0.8) < 0.05


@pytest.mark.parametrize("case", ["llama", "qwen3moe", "gemma3-capped", "gemma4-small", "qwen35"])
def test_any_thread_count_gives_the_same_bits(case, kernels, tmp_path):
    path = write_model(tmp_path / "model.gguf", case, {"vocab_size": 320}, tensors=quantised(case)[0])
    results = []
    for threads in (1, 2, 3, 26):
        with Model.load(path, kernels, threads=threads) as model:
            results.append(prompt_then_tokens(model).tobytes() + model.logits(TOKENS * 5).tobytes())
    assert len(set(results)) == 1
