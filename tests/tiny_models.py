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

# The architecture, its metadata, and optional tensors.
CASES = {
    "llama": ("llama", {}, {"output"}),
    "llama-3": ("llama", {"rope.freq_base": 5e5}, {"rope_freqs"}),
    "llama-linear": ("llama", LINEAR | {"attention.head_count_kv": 4}, {"qkv_bias", "output_bias"}),
    "llama-yarn": ("llama", YARN | {"attention.head_count_kv": 1}, set()),
    "llama-odd": ("llama", ODD, {"output"}),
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
    "phi3": ("phi3", {}, {"output"}),
    "phi3-long": ("phi3", PHI | {ORIGINAL: 16}, {"rope_factors"}),
    "phi3-short": ("phi3", PHI | {ORIGINAL: CONTEXT}, {"rope_factors"}),
}


def describe(case, changes=None):
    """The metadata and float32 tensors of a case, with changes to its sizes."""
    architecture, own, optional = CASES[case]
    sizes = SIZES | own | (changes or {})
    random = np.random.RandomState(0)  # its stream never changes, which pinned results need
    width, hidden, tokens = (sizes[key] for key in ("embedding_length", "feed_forward_length", "vocab_size"))
    head = sizes.get("attention.key_length", width // sizes["attention.head_count"])
    queries, keys = head * sizes["attention.head_count"], head * sizes["attention.head_count_kv"]
    tensors = {}

    def matrix(name, *shape, biased=False):
        tensors[f"{name}.weight"] = (random.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)
        if biased:
            tensors[f"{name}.bias"] = random.uniform(-1, 1, shape[0]).astype(np.float32)

    def factors(name, size, most=1.5):
        tensors[f"{name}.weight"] = random.uniform(0.5, most, size).astype(np.float32)

    matrix("token_embd", tokens, width)
    for block in (f"blk.{index}" for index in range(sizes["block_count"])):
        factors(f"{block}.attn_norm", width)
        factors(f"{block}.ffn_norm", width)
        matrix(f"{block}.attn_output", width, queries, biased="output_bias" in optional)
        parts = (
            {"qkv": queries + 2 * keys} if architecture == "phi3" else {"q": queries, "k": keys, "v": keys}
        )
        for name, rows in parts.items():
            matrix(f"{block}.attn_{name}", rows, width, biased="qkv_bias" in optional)
        if architecture in ("qwen3", "qwen3moe", "gemma3"):
            factors(f"{block}.attn_q_norm", head)
            factors(f"{block}.attn_k_norm", head)
        if architecture == "gemma3":
            factors(f"{block}.post_attention_norm", width)
            factors(f"{block}.post_ffw_norm", width)
        if experts := sizes.get("expert_count"):
            rows = sizes.get("expert_feed_forward_length", hidden)
            matrix(f"{block}.ffn_gate_inp", experts, width)
            matrix(f"{block}.ffn_gate_exps", experts, rows, width)
            matrix(f"{block}.ffn_up_exps", experts, rows, width)
            matrix(f"{block}.ffn_down_exps", experts, width, rows)
        else:
            for name, rows in (
                {"up": 2 * hidden} if architecture == "phi3" else {"gate": hidden, "up": hidden}
            ).items():
                matrix(f"{block}.ffn_{name}", rows, width)
            matrix(f"{block}.ffn_down", width, hidden)
    factors("output_norm", width)
    if "output" in optional:
        matrix("output", tokens, width)
    for name in ["rope_freqs"] * ("rope_freqs" in optional) + ["rope_factors_long", "rope_factors_short"] * (
        "rope_factors" in optional
    ):
        factors(name, sizes.get("rope.dimension_count", head) // 2, most=8)

    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "no_vocab"}
    return metadata | {f"{architecture}.{key}": value for key, value in sizes.items()}, tensors


def write_model(path, case="llama", changes=None, metadata=None, tensors=None):
    """Write a case, with `metadata` and `tensors` laid over its own. None removes an entry."""
    merged = (
        own | (extra or {}) for own, extra in zip(describe(case, changes), (metadata, tensors), strict=True)
    )
    return write_gguf(path, *({k: v for k, v in part.items() if v is not None} for part in merged))


def write_talking_model(path, tensors=None, pre="qwen2"):
    """A llama with a tokenizer and a chat template."""
    keys = vocabulary(pre, add_bos_token=True) | {"tokenizer.chat_template": CHATML}
    return write_model(path, "llama", {"vocab_size": len(keys["tokenizer.ggml.tokens"])}, keys, tensors)
