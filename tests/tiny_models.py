"""Small seeded models of every architecture, and of every RoPE scaling."""

import numpy as np

from tiny_gguf import write_gguf
from tiny_text import CHATML, vocabulary

TOKENS = np.random.RandomState(1).randint(0, 300, 45).tolist()
CONTEXT = 256
SIZES = {
    "block_count": 2,
    "context_length": CONTEXT,
    "embedding_length": 128,
    "feed_forward_length": 160,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "vocab_size": 301,
}
WIDE_HEADS = {"attention.key_length": 64, "attention.value_length": 64, "rope.freq_base": 1e6}
ODD = {
    "embedding_length": 54,
    "feed_forward_length": 37,
    "attention.head_count": 3,
    "attention.head_count_kv": 1,
}
EXPERTS = {"expert_count": 8, "expert_used_count": 3}
GEMMA = WIDE_HEADS | {"block_count": 7, "attention.sliding_window": 8}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
PHI = {"rope.dimension_count": 24, "rope.scaling.attn_factor": 1.19}
ORIGINAL = "rope.scaling.original_context_length"
LONGROPE = {"rope_factors_long", "rope_factors_short"}
GEMMA4 = WIDE_HEADS | {
    "attention.key_length_swa": 32,
    "attention.value_length_swa": 32,
    "attention.sliding_window": 8,
    "attention.shared_kv_layers": 0,
    "embedding_length_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope.dimension_count": 64,
    "rope.dimension_count_swa": 32,
    "rope.freq_base_swa": 500.0,
}
GEMMA4_SMALL = GEMMA4 | {
    "block_count": 6,
    "attention.sliding_window_pattern": [True, True, False] * 2,
    "attention.shared_kv_layers": 3,
    "embedding_length_per_layer_input": 32,
    "feed_forward_length": [96] * 3 + [192] * 3,
}
GEMMA4_EXPERTS = (
    GEMMA4
    | EXPERTS
    | {
        "attention.sliding_window_pattern": [True, False],
        "attention.head_count_kv": [2, 1],
        "expert_feed_forward_length": 64,
    }
)
GPT_OSS = WIDE_HEADS | YARN | EXPERTS | {"expert_feed_forward_length": 96, "attention.sliding_window": 8}
MINISTRAL = YARN | {
    ORIGINAL: 16,
    "rope.scaling.factor": 16.0,
    "rope.scaling.yarn_beta_fast": 2.0,
    "rope.scaling.yarn_beta_slow": 0.1,
    "rope.scaling.yarn_log_multiplier": 1.0,
    "attention.temperature_scale": 0.5,
}
QWEN35 = WIDE_HEADS | {
    "block_count": 4,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
}
QWEN35_MOE = (
    QWEN35
    | EXPERTS
    | {
        "block_count": 3,
        "full_attention_interval": 2,
        "expert_feed_forward_length": 64,
        "expert_shared_feed_forward_length": 96,
        "ssm.state_size": 64,
        "ssm.time_step_rank": 2,
    }
)
LFM2 = {"block_count": 4, "attention.head_count_kv": [0, 0, 2, 0], "shortconv.l_cache": 3}

# The architecture, its metadata, and optional tensors.
CASES = {
    "llama": ("llama", {}, {"output"}),
    "llama-3": ("llama", {"rope.freq_base": 5e5}, {"rope_freqs"}),
    "llama-linear": ("llama", LINEAR | {"attention.head_count_kv": 4}, {"qkv_bias", "output_bias"}),
    "llama-yarn": ("llama", YARN | {"attention.head_count_kv": 1}, set()),
    "llama-odd": ("llama", ODD, {"output"}),
    "llama-biased": ("llama", {}, {"ffn_bias"}),
    "smollm3": ("smollm3", {"block_count": 4}, set()),
    "mistral3": ("mistral3", MINISTRAL, {"output"}),
    "gpt-oss": ("gpt-oss", GPT_OSS, {"output", "qkv_bias", "output_bias", "ffn_bias"}),
    "gemma4-small": ("gemma4", GEMMA4_SMALL, set()),
    "gemma4-experts": ("gemma4", GEMMA4_EXPERTS, {"keys_as_values"}),
    "mixtral": ("llama", EXPERTS, {"output"}),
    "qwen2": ("qwen2", {"rope.freq_base": 1e6, "use_parallel_residual": True}, {"qkv_bias"}),
    "qwen3": ("qwen3", WIDE_HEADS | YARN, {"output"}),
    "qwen3moe": ("qwen3moe", WIDE_HEADS | EXPERTS | {"expert_feed_forward_length": 96}, {"output"}),
    "gemma3": ("gemma3", GEMMA | LINEAR, set()),
    "gemma3-capped": (
        "gemma3",
        GEMMA
        | {
            "final_logit_softcapping": 2.0,
            "attention.sliding_window_pattern": 2,
            "rope.freq_base_swa": 500.0,
        },
        set(),
    ),
    "gemma3-27b": ("gemma3", GEMMA | {"block_count": 62, "feed_forward_length": 32}, set()),
    "qwen35": ("qwen35", QWEN35, set()),
    "qwen35moe": ("qwen35moe", QWEN35_MOE, {"output"}),
    "lfm2": ("lfm2", LFM2, set()),
    "phi3": ("phi3", {}, {"output"}),
    "phi3-long": ("phi3", PHI | {ORIGINAL: 16}, LONGROPE),
    "phi3-short": ("phi3", PHI | {ORIGINAL: CONTEXT}, LONGROPE),
}


class Tensors(dict):
    """Seeded float32 tensors by name."""

    def __init__(self):
        self.random = np.random.RandomState(0)  # its stream never changes, which pinned results need

    def matrix(self, name, *shape, biased=False, gain=1):
        values = gain * self.random.standard_normal(shape) / np.sqrt(shape[-1])
        self[f"{name}.weight"] = values.astype(np.float32)
        if biased:
            self[f"{name}.bias"] = self.random.uniform(-1, 1, shape[:-1]).astype(np.float32)

    def factors(self, name, size, most=1.5, gain=1, suffix="weight"):
        self[f"{name}.{suffix}"] = (gain * self.random.uniform(0.5, most, size)).astype(np.float32)


def llama_like_block(tensors, index, architecture, sizes, optional):
    block, width, hidden = f"blk.{index}", sizes["embedding_length"], sizes["feed_forward_length"]
    head = head_size(sizes)
    queries, keys = head * sizes["attention.head_count"], head * sizes["attention.head_count_kv"]
    tensors.factors(f"{block}.attn_norm", width)
    tensors.factors(
        f"{block}.post_attention_norm" if architecture == "gpt-oss" else f"{block}.ffn_norm", width
    )
    tensors.matrix(f"{block}.attn_output", width, queries, biased="output_bias" in optional)
    parts = {"qkv": queries + 2 * keys} if architecture == "phi3" else {"q": queries, "k": keys, "v": keys}
    for name, rows in parts.items():
        tensors.matrix(f"{block}.attn_{name}", rows, width, biased="qkv_bias" in optional)
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        tensors.factors(f"{block}.attn_q_norm", head)
        tensors.factors(f"{block}.attn_k_norm", head)
    if architecture == "gemma3":
        tensors.factors(f"{block}.post_attention_norm", width)
        tensors.factors(f"{block}.post_ffw_norm", width)
    gain = 1
    if architecture == "gpt-oss":
        tensors.factors(f"{block}.attn_sinks", sizes["attention.head_count"], gain=3)
        gain = 4  # enough to reach the clamp
    biased = "ffn_bias" in optional
    if experts := sizes.get("expert_count"):
        rows = sizes.get("expert_feed_forward_length", hidden)
        tensors.matrix(f"{block}.ffn_gate_inp", experts, width, biased=biased)
        tensors.matrix(f"{block}.ffn_gate_exps", experts, rows, width, biased=biased, gain=gain)
        tensors.matrix(f"{block}.ffn_up_exps", experts, rows, width, biased=biased, gain=gain)
        tensors.matrix(f"{block}.ffn_down_exps", experts, width, rows, biased=biased, gain=gain**-2)
    else:
        parts = {"up": 2 * hidden} if architecture == "phi3" else {"gate": hidden, "up": hidden}
        for name, rows in parts.items():
            tensors.matrix(f"{block}.ffn_{name}", rows, width, biased=biased)
        tensors.matrix(f"{block}.ffn_down", width, hidden, biased=biased)


def gemma4_block(tensors, index, architecture, sizes, optional):
    block, width, layers = f"blk.{index}", sizes["embedding_length"], sizes["block_count"]
    local = sizes["attention.sliding_window_pattern"][index]
    head = sizes["attention.key_length_swa" if local else "attention.key_length"]
    hidden, kv_heads = (
        np.broadcast_to(sizes[key], layers)[index]
        for key in ("feed_forward_length", "attention.head_count_kv")
    )
    for name in ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"):
        tensors.factors(f"{block}.{name}", width)
    tensors.matrix(f"{block}.attn_q", sizes["attention.head_count"] * head, width)
    tensors.factors(f"{block}.attn_q_norm", head, gain=head**-0.5)  # the model does not scale its scores
    if index < layers - sizes["attention.shared_kv_layers"]:
        tensors.matrix(f"{block}.attn_k", kv_heads * head, width)
        tensors.factors(f"{block}.attn_k_norm", head)
        if local or "keys_as_values" not in optional:
            tensors.matrix(f"{block}.attn_v", kv_heads * head, width, gain=3)
    tensors.matrix(f"{block}.attn_output", width, sizes["attention.head_count"] * head)
    tensors.matrix(f"{block}.ffn_gate", hidden, width)
    tensors.matrix(f"{block}.ffn_up", hidden, width)
    tensors.matrix(f"{block}.ffn_down", width, hidden)
    tensors.factors(f"{block}.layer_output_scale", 1, most=0.9)
    if experts := sizes.get("expert_count"):
        rows = sizes["expert_feed_forward_length"]
        for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
            tensors.factors(f"{block}.{name}", width)
        tensors.matrix(f"{block}.ffn_gate_inp", experts, width)
        tensors.factors(f"{block}.ffn_gate_inp", width, gain=3 * width**0.5, suffix="scale")
        tensors.matrix(f"{block}.ffn_gate_up_exps", experts, 2 * rows, width)
        tensors.matrix(f"{block}.ffn_down_exps", experts, width, rows)
        tensors.factors(f"{block}.ffn_down_exps", experts, suffix="scale")
    if per_layer := sizes["embedding_length_per_layer_input"]:
        tensors.matrix(f"{block}.inp_gate", per_layer, width)
        tensors.matrix(f"{block}.proj", width, per_layer)
        tensors.factors(f"{block}.post_norm", width)
        if index == 0:
            tensors.matrix("per_layer_token_embd", sizes["vocab_size"], layers * per_layer, gain=2)
            tensors.matrix("per_layer_model_proj", layers * per_layer, width)
            tensors.factors("per_layer_proj_norm", per_layer)
    tensors["rope_freqs.weight"] = np.repeat(np.float32([1, 1e30, 1e30, 1e30]), head_size(sizes) // 8)


def normed_attention(tensors, block, sizes, kv_heads, gated=False):
    width, head, heads = sizes["embedding_length"], head_size(sizes), sizes["attention.head_count"]
    for name, count in {"q": heads * (1 + gated), "k": kv_heads, "v": kv_heads}.items():
        tensors.matrix(f"{block}.attn_{name}", count * head, width)
    tensors.matrix(f"{block}.attn_output", width, heads * head, gain=1 + gated)
    tensors.factors(f"{block}.attn_q_norm", head)
    tensors.factors(f"{block}.attn_k_norm", head)


def feed_forward(tensors, block, width, rows, *experts, suffix=""):
    tensors.matrix(f"{block}.ffn_gate{suffix}", *experts, rows, width)
    tensors.matrix(f"{block}.ffn_up{suffix}", *experts, rows, width)
    tensors.matrix(f"{block}.ffn_down{suffix}", *experts, width, rows)


def qwen35_block(tensors, index, architecture, sizes, optional):
    block, width = f"blk.{index}", sizes["embedding_length"]
    predicts = index >= sizes["block_count"] - sizes.get("nextn_predict_layers", 0)
    tensors.factors(f"{block}.attn_norm", width)
    tensors.factors(f"{block}.post_attention_norm", width)
    if predicts or (index + 1) % sizes.get("full_attention_interval", 4) == 0:
        normed_attention(tensors, block, sizes, sizes["attention.head_count_kv"], gated=True)
    else:
        heads, values = sizes["ssm.time_step_rank"], sizes["ssm.inner_size"]
        mixed = 2 * sizes["ssm.group_count"] * sizes["ssm.state_size"] + values
        for name, rows in {
            "attn_qkv": mixed,
            "attn_gate": values,
            "ssm_beta": heads,
            "ssm_alpha": heads,
        }.items():
            tensors.matrix(f"{block}.{name}", rows, width)
        tensors.matrix(f"{block}.ssm_conv1d", mixed, sizes["ssm.conv_kernel"])
        tensors.factors(f"{block}.ssm_dt", heads, suffix="bias")
        tensors[f"{block}.ssm_a"] = -np.geomspace(
            0.005, 0.5, heads, dtype=np.float32
        )  # long and short memories
        tensors.factors(f"{block}.ssm_norm", sizes["ssm.state_size"])
        tensors.matrix(f"{block}.ssm_out", width, values)
    if experts := sizes.get("expert_count"):
        tensors.matrix(f"{block}.ffn_gate_inp", experts, width)
        tensors.matrix(f"{block}.ffn_gate_inp_shexp", width)
        feed_forward(tensors, block, width, sizes["expert_feed_forward_length"], experts, suffix="_exps")
        feed_forward(tensors, block, width, sizes["expert_shared_feed_forward_length"], suffix="_shexp")
    else:
        feed_forward(tensors, block, width, sizes["feed_forward_length"])
    if predicts:
        tensors.matrix(f"{block}.nextn.eh_proj", width, 2 * width)
        for name in ("enorm", "hnorm", "shared_head_norm"):
            tensors.factors(f"{block}.nextn.{name}", width)


def lfm2_block(tensors, index, architecture, sizes, optional):
    block, width = f"blk.{index}", sizes["embedding_length"]
    tensors.factors(f"{block}.attn_norm", width)
    tensors.factors(f"{block}.ffn_norm", width)
    if kv_heads := sizes["attention.head_count_kv"][index]:
        normed_attention(tensors, block, sizes, kv_heads)
    else:
        tensors.matrix(f"{block}.shortconv.in_proj", 3 * width, width)
        tensors.matrix(f"{block}.shortconv.conv", width, sizes["shortconv.l_cache"])
        tensors.matrix(f"{block}.shortconv.out_proj", width, width)
    feed_forward(tensors, block, width, sizes["feed_forward_length"])


# What writes a block's tensors, where that is not `llama_like_block`.
BLOCKS = {"gemma4": gemma4_block, "lfm2": lfm2_block, "qwen35": qwen35_block, "qwen35moe": qwen35_block}


def head_size(sizes):
    return sizes.get("attention.key_length", sizes["embedding_length"] // sizes["attention.head_count"])


def describe(case, changes=None):
    """The metadata and float32 tensors of a case, with changes to its sizes."""
    architecture, own, optional = CASES[case]
    sizes = SIZES | own | (changes or {})
    width, tokens, tensors = sizes["embedding_length"], sizes["vocab_size"], Tensors()
    tensors.matrix("token_embd", tokens, width)
    for index in range(sizes["block_count"]):
        BLOCKS.get(architecture, llama_like_block)(tensors, index, architecture, sizes, optional)
    tensors.factors("token_embd_norm" if architecture == "lfm2" else "output_norm", width)
    if "output" in optional:
        tensors.matrix("output", tokens, width)
    pairs = sizes.get("rope.dimension_count", head_size(sizes)) // 2
    for name in ("rope_freqs", "rope_factors_long", "rope_factors_short"):
        if name in optional:
            tensors.factors(name, pairs, most=8)

    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "no_vocab"}
    return metadata | {f"{architecture}.{key}": value for key, value in sizes.items()}, dict(tensors)


def write_model(path, case="llama", changes=None, metadata=None, tensors=None):
    """Write a case, with `metadata` and `tensors` laid over its own. None removes an entry."""
    merged = (
        own | (extra or {}) for own, extra in zip(describe(case, changes), (metadata, tensors), strict=True)
    )
    return write_gguf(path, *({k: v for k, v in part.items() if v is not None} for part in merged))


def write_talking_model(path, tensors=None, pre="qwen2", case="llama", metadata=None, changes=None):
    """A model with a tokenizer and a chat template."""
    keys = vocabulary(pre, add_bos_token=True) | {"tokenizer.chat_template": CHATML} | (metadata or {})
    sizes = {"vocab_size": len(keys["tokenizer.ggml.tokens"])} | (changes or {})
    return write_model(path, case, sizes, keys, tensors)
