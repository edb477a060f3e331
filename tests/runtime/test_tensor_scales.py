"""NVFP4 files keep a factor beside each matrix. It must act as if the weights had been multiplied by it."""

import re

import gguf
import numpy as np
import pytest

from rowloom.runtime import Model
from tiny_models import TOKENS, describe, write_model

SCALED = re.compile(
    r"(blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down|gate_up)(_exps)?)|output)\.weight"
)
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def seeded_nvfp4(shape, generator):
    blocks = generator.integers(0, 256, (*shape[:-1], shape[-1] // 64, 36), np.uint8)
    blocks[..., :4] = generator.integers(0x50, 0x60, blocks[..., :4].shape)
    data = blocks.reshape(*shape[:-1], -1)
    return data, gguf.quants.dequantize(data, NVFP4)


def scaled_and_folded(case):
    """Matrices with tensor scales, in NVFP4 where they fit, and the same weights as plain floats."""
    generator, scaled, folded = np.random.default_rng(0), {}, {}
    for name, values in describe(case)[-1].items():
        if not SCALED.fullmatch(name):
            continue
        stem, scales = name.removesuffix("weight"), generator.uniform(0.2, 1, values.shape[:-2] or 1)
        if values.shape[-1] % 64 == 0:
            data, values = seeded_nvfp4(values.shape, generator)
            scaled[name] = (NVFP4.value, values.shape[::-1], data.tobytes())
            scales /= values.std() * np.sqrt(values.shape[-1])
        scaled[stem + "scale"] = scales.astype(np.float32)
        scaled[stem + "input_scale"] = np.full(scales.shape, 7, np.float32)
        folded[name] = (values * scales.reshape(*values.shape[:-2], 1, 1)).astype(np.float32)
        if "down_exps" in name:  # Gemma 4 has one of its own
            folded[stem + "scale"] = np.ones(scales.shape, np.float32)
    return scaled, folded


@pytest.mark.parametrize("case", ["llama", "llama-biased", "phi3", "qwen3moe", "gpt-oss", "gemma4-experts"])
def test_a_tensor_scale_multiplies_the_weights_and_not_the_bias(case, kernels, tmp_path):
    logits = []
    for name, tensors in zip(("scaled", "folded"), scaled_and_folded(case), strict=True):
        with Model.load(write_model(tmp_path / f"{name}.gguf", case, tensors=tensors), kernels, 1) as model:
            logits.append(model.logits(TOKENS[:12]))
    # Activations become bytes for NVFP4, which now and then also picks another expert.
    errors = np.abs(logits[0] - logits[1]).max(axis=1) / logits[1].std()
    assert np.median(errors) < 0.08
