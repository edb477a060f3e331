"""Small seeded models as Transformers saves them, and their forward pass in NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG = {
    "vocab_size": 288, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5, "rope_theta": 500.0,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "mistral": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
}  # fmt: skip


def byte_tokenizer():
    vocabulary = {text: i for i, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "th"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def feed_forward_names(config):
    """The router, and the gate, up and down projections of each expert."""
    if config["model_type"] == "mixtral":
        experts = [[f"block_sparse_moe.experts.{e}.w{i}" for i in (1, 3, 2)] for e in range(4)]
        return "block_sparse_moe.gate", experts
    prefixes = [f"mlp.experts.{e}" for e in range(4)] if "num_experts" in config else ["mlp"]
    experts = [[f"{prefix}.{name}_proj" for name in ("gate", "up", "down")] for prefix in prefixes]
    return ("mlp.gate" if len(experts) > 1 else None), experts


def make_model(family="llama", **settings):
    config = {"model_type": family, **CONFIG, **FAMILIES[family], **settings}
    rng, width, head = np.random.default_rng(0), config["hidden_size"], config.get("head_dim", 16)
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.o_proj": (width, queries),
    }
    layer |= {f"self_attn.{x}_proj": (queries if x == "q" else keys, width) for x in "qkv"}
    if family.startswith("qwen3"):
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    router, experts = feed_forward_names(config)
    if router:
        layer[router] = (len(experts), width)
    for gate, up, down in experts:
        layer |= {gate: (inner, width), up: (inner, width), down: (width, inner)}
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(2) for name, shape in layer.items()}
    if family == "qwen2" or config.get("attention_bias"):
        biased = [
            name for name in shapes if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
        ]
        shapes |= {name.replace("weight", "bias"): shapes[name][:1] for name in biased}
    if config.get("mlp_bias"):
        shapes |= {name.replace("weight", "bias"): shapes[name][:1] for name in shapes if ".mlp." in name}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)

    def draw(shape):
        values = rng.normal(size=shape)
        return (1 + values / 4 if len(shape) == 1 else 1.5 * values / shape[1] ** 0.5).astype(np.float32)

    return config, {name: draw(shape) for name, shape in shapes.items()}


def save_model(folder, config, weights, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    files = {
        name: f"model-{i % shards}.safetensors" if shards > 1 else "model.safetensors"
        for i, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file({name: values for name, values in weights.items() if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def rotation(config, head):
    """Each pair's angle per position, and the factor on the rotated vectors."""
    scaling, base = config.get("rope_scaling") or {}, config["rope_theta"]
    speeds, factor = base ** (-np.arange(0, head, 2) / head), scaling.get("factor", 1)
    trained = scaling.get("original_max_position_embeddings")
    match scaling.get("rope_type"):
        case "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = np.clip((trained * speeds / (2 * np.pi) - low) / (high - low), 0, 1)
            return speeds * (kept + (1 - kept) / factor), 1
        case "yarn":
            first, last = (
                head * np.log(trained / (2 * np.pi * turns)) / (2 * np.log(base)) for turns in (32, 1)
            )
            first, last = max(np.floor(first), 0), np.ceil(last)
            stretched = np.clip((np.arange(head // 2) - first) / (last - first), 0, 1)
            return speeds * (1 - stretched + stretched / factor), 1 + 0.1 * np.log(factor)
    return speeds / factor, 1


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def logits(config, weights, tokens):
    head, count = config.get("head_dim", 16), len(tokens)
    speeds, gain = rotation(config, head)
    turns = gain * np.exp(1j * np.arange(count)[:, None, None] * speeds)
    router, experts = feed_forward_names(config)

    def norm(x, name):
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(x, name):
        y = linear(x, f"{name}_proj").reshape(count, -1, head)
        y = norm(y, f"{name}_norm") if f"{name}_norm.weight" in weights else y
        return y.repeat(config["num_attention_heads"] // y.shape[1], axis=1)

    x = weights["model.embed_tokens.weight"][tokens].astype(float)
    for layer in ("model.layers.0", "model.layers.1"):
        q, k, v = (heads(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.{name}") for name in "qkv")
        q, k = ((y[..., : head // 2] + 1j * y[..., head // 2 :]) * turns for y in (q, k))
        scores = np.einsum("ihd,jhd->hij", q, k.conj()).real / head**0.5
        attended = np.einsum("hij,jhd->ihd", softmax(np.where(np.tri(count), scores, -np.inf)), v)
        x = x + linear(attended.reshape(count, -1), f"{layer}.self_attn.o_proj")
        y, shares = norm(x, f"{layer}.post_attention_layernorm"), np.ones((count, 1))
        if router:
            votes = linear(y, f"{layer}.{router}")
            shares = softmax(np.where(votes >= np.sort(votes)[:, -2:-1], votes, -np.inf))
        for share, names in zip(shares.T, experts, strict=True):
            gate, up = (linear(y, f"{layer}.{name}") for name in names[:2])
            x = x + share[:, None] * linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.{names[2]}")
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in weights else "model.embed_tokens")
