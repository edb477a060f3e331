"""The sampling that generation_config.json recommends, under llama.cpp's keys."""

import numpy as np

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.huggingface.json_object import JsonObject

# By the name in Transformers: the name in GGUF, and the largest value.
NUMBERS = {
    "temperature": ("temp", 1e6),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "repetition_penalty": ("penalty_repeat", 1e6),
}


def convert_sampling(generation: JsonObject) -> Metadata:
    keys: Metadata = {}
    for name, (key, most) in NUMBERS.items():
        if name in generation.values:
            keys[key] = np.float32(generation.number_within(name, 0, most))
    if "top_k" in generation.values:  # vLLM spells "all" as -1
        keys["top_k"] = np.int32(max(0, generation.integer("top_k", None, -1, 2**31 - 1)))
    if not generation.flag("do_sample", True):
        keys["temp"] = np.float32(0)
    return {f"general.sampling.{key}": value for key, value in keys.items()}
