"""A checkpoint's RoPE settings as llama.cpp expects them."""

import numpy as np

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.huggingface.json_object import JsonObject

PLAIN_YARN = {
    "attention_factor": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "extrapolation_factor": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}


def convert_rope(
    config: JsonObject, architecture: str, head_size: int
) -> tuple[Metadata, list[TensorStream]]:
    """Keys without the architecture's prefix, and the tensor of frequency factors if one is needed."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope.require({"partial_rotary_factor": 1, "mrope_section": None, "full_attention": None})
    base = rope.number("rope_theta") if rope.get("rope_theta") else config.number("rope_theta", 10000)
    keys: Metadata = {"rope.freq_base": np.float32(base), "rope.dimension_count": np.uint32(head_size)}
    kind_key = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.get(kind_key, "default")
    if kind == "llama3" and architecture == "llama":
        return keys, [_llama3_factors(rope, base, head_size)]
    if kind not in ("default", "linear", "yarn"):
        raise rope.unsupported(kind_key)
    if kind != "default":
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": np.float32(rope.number("factor"))}
    if kind == "yarn":
        rope.require(PLAIN_YARN)
        trained = rope.count("original_max_position_embeddings", config.count("max_position_embeddings"))
        keys["rope.scaling.original_context_length"] = np.uint32(trained)
    return keys, []


def _llama3_factors(rope: JsonObject, base: float, head_size: int) -> TensorStream:
    """Slow rotations are stretched by `factor` and fast ones are kept, with a linear blend between."""
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    turns = rope.count("original_max_position_embeddings") * frequencies / (2 * np.pi)
    bounds = [rope.number("low_freq_factor"), rope.number("high_freq_factor")]
    speeds = np.interp(turns, bounds, [1 / rope.number("factor"), 1])
    return TensorStream.of_floats("rope_freqs.weight", 1 / speeds)
