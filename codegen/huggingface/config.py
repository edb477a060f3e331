"""The config.json of the llama and qwen families, as GGUF's hyperparameters."""

from dataclasses import dataclass, replace

import numpy as np

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.codegen.huggingface.rope import convert_rope
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.text.tokenizer import MAX_VOCABULARY


@dataclass(frozen=True)
class Family:
    architecture: str
    biased: tuple[str, ...] = ()  # the projections whose bias llama.cpp applies
    head_norms: bool = False
    experts: str | None = None  # the module that holds the router and the experts
    expert_modules: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


MAX_HEAD_SIZE = 1 << 12
QKV = ("attn_q", "attn_k", "attn_v")
LLAMA = Family("llama", biased=(*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"))
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": replace(LLAMA, experts="block_sparse_moe", expert_modules=("w1", "w3", "w2")),
    "qwen2": Family("qwen2", biased=QKV),
    "qwen3": Family("qwen3", head_norms=True),
    "qwen3_moe": Family("qwen3moe", head_norms=True, experts="mlp"),
}
# What Transformers assumes where config.json is silent, as far as it depends on the model type.
DEFAULTS: dict[str, dict[str, object]] = {
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen2": {"num_key_value_heads": 32},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
}
IMPLEMENTED: dict[str, object] = {
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


class ModelConfig:
    """What config.json says of a model. Making one refuses whatever the GGUF file could not express."""

    def __init__(self, config: JsonObject) -> None:
        model_type = config.text("model_type")
        if model_type not in FAMILIES:
            raise RowloomError(
                f"convert does not know the model type {model_type!r} of {config.origin}; it reads "
                f"{', '.join(FAMILIES)}, and llama.cpp's convert_hf_to_gguf.py reads more"
            )
        config = config.with_defaults(DEFAULTS.get(model_type, {}))
        config.require(IMPLEMENTED)
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise config.unsupported("hidden_act")
        _refuse_sliding_layers(config)
        if model_type == "qwen3_moe" and not config.get("norm_topk_prob"):
            raise config.unsupported("norm_topk_prob")
        self.json, self.family = config, FAMILIES[model_type]
        self.vocabulary_size = config.count("vocab_size")
        if self.vocabulary_size > MAX_VOCABULARY:
            raise config.unsupported("vocab_size")
        self.width = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        unusable = self.head_size % 2 or self.head_size > MAX_HEAD_SIZE
        if unusable or (model_type == "qwen2" and self.head_size * self.heads != self.width):
            raise config.unsupported("head_dim")
        self.layers = config.count("num_hidden_layers")
        self.tied = config.flag("tie_word_embeddings", False)
        self.inner_width = config.count("intermediate_size")
        self.rope_keys, self.rope_tensors = convert_rope(config, self.family.architecture, self.head_size)

    def metadata(self) -> Metadata:
        config = self.json
        context = config.count("max_position_embeddings")
        if config.get("model_type") in ("mistral", "mixtral"):
            # The llama architecture has no sliding window, and is exact for as long as the window is.
            context = min(context, config.count("sliding_window", context))
        counts = {
            "block_count": self.layers,
            "context_length": context,
            "embedding_length": self.width,
            "feed_forward_length": self.inner_width,
            "vocab_size": self.vocabulary_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }
        if self.family.experts:
            counts |= {"expert_count": self.experts, "expert_used_count": config.count("num_experts_per_tok")}
        if config.get("moe_intermediate_size"):
            counts["expert_feed_forward_length"] = self.expert_width
        keys: Metadata = {key: np.uint32(count) for key, count in counts.items()}
        keys["attention.layer_norm_rms_epsilon"] = np.float32(config.number("rms_norm_eps", 1e-6))
        return {f"{self.family.architecture}.{key}": value for key, value in (keys | self.rope_keys).items()}

    @property
    def experts(self) -> int:
        return self.json.count("num_local_experts", self.json.get("num_experts"))

    @property
    def expert_width(self) -> int:
        return self.json.count("moe_intermediate_size", self.inner_width)


def _refuse_sliding_layers(config: JsonObject) -> None:
    kinds = config.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise config.unsupported("layer_types")
    if config.get("use_sliding_window") and not kinds:
        # Qwen's dense models slide only from this layer on, which is often past their last.
        first = (
            0
            if config.get("model_type") == "qwen3_moe"
            else config.integer("max_window_layers", 28, 0, 2**31)
        )
        if first < config.count("num_hidden_layers"):
            raise config.unsupported("use_sliding_window")
