"""The tiny models as Transformers' own classes, which are the reference for what a model computes."""

import re

import numpy as np
import torch
import transformers

from tiny_models import describe, head_size

# GGUF's names for Transformers', without the layer's prefix and the suffix.
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
}
GPT_OSS_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "gate_up.weight",
    "mlp.experts.gate_up_proj_bias": "gate_up.bias",
    "mlp.experts.down_proj": "down.weight",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
GEMMA4_NAMES = {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{x}": f"post_ffw_norm{x}" for x in ("", "_1", "_2")},
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
}

QWEN35_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    **{f"linear_attn.in_proj_{x}": name for x, name in {"qkv": "attn_qkv", "z": "attn_gate"}.items()},
    **{f"linear_attn.in_proj_{name[0]}": f"ssm_{name}" for name in ("alpha", "beta")},
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "log_rates",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
}
LFM2_NAMES = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    **{f"conv.{x}": f"shortconv.{x}.weight" for x in ("in_proj", "conv", "out_proj")},
    **{f"self_attn.{x}_layernorm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.out_proj": "attn_output",
    **{f"feed_forward.w{i}": f"ffn_{x}" for i, x in enumerate(("gate", "down", "up"), 1)},
}


def rope_parameters(sizes, tensors):
    parameters = {"rope_type": "default", "rope_theta": sizes.get("rope.freq_base", 1e4)}
    scaling = {key.removeprefix("rope.scaling."): value for key, value in sizes.items()}
    if "original_context_length" in scaling:
        parameters["original_max_position_embeddings"] = scaling["original_context_length"]
    if scaling.get("type") == "yarn":
        parameters |= {"rope_type": "yarn", "factor": scaling["factor"]}
        names = {
            "yarn_beta_fast": "beta_fast",
            "yarn_beta_slow": "beta_slow",
            "yarn_truncate": "truncate",
            "yarn_attn_factor": "attention_factor",
            "yarn_log_multiplier": "mscale_all_dim",
            "attention.temperature_scale": "llama_4_scaling_beta",
        }
        parameters |= {"mscale": 1.0} | {names[key]: scaling[key] for key in names.keys() & scaling.keys()}
    if "rope_factors_long.weight" in tensors:
        parameters |= {f"{x}_factor": tensors[f"rope_factors_{x}.weight"].tolist() for x in ("long", "short")}
        parameters |= {"rope_type": "longrope", "attention_factor": scaling["attn_factor"]}
        parameters["partial_rotary_factor"] = sizes["rope.dimension_count"] / head_size(sizes)
    return parameters


def layer_types(flags):
    return ["sliding_attention" if local else "full_attention" for local in flags]


def phi3(sizes, tensors):
    original = sizes.get("rope.scaling.original_context_length", sizes["context_length"])
    return "phi3", {}, {"original_max_position_embeddings": original}


def gpt_oss(sizes, tensors):
    for index in range(sizes["block_count"]):
        block = f"blk.{index}."
        for suffix in ("weight", "bias"):
            halves = [tensors[f"{block}ffn_{half}_exps.{suffix}"] for half in ("gate", "up")]
            alternating = np.stack(halves, 2).reshape(len(halves[0]), -1, *halves[0].shape[2:])
            tensors[f"{block}gate_up.{suffix}"] = np.moveaxis(alternating, 1, -1)
        tensors[f"{block}down.weight"] = tensors[f"{block}ffn_down_exps.weight"].swapaxes(1, 2)
    settings = {
        "intermediate_size": sizes["expert_feed_forward_length"],
        "num_local_experts": sizes["expert_count"],
        "num_experts_per_tok": sizes["expert_used_count"],
    }
    return "gpt_oss", GPT_OSS_NAMES, settings


def gemma4(sizes, tensors):
    hidden, kv_heads = (
        np.ravel(sizes[key]).tolist() for key in ("feed_forward_length", "attention.head_count_kv")
    )
    global_rope = {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": sizes["rope.freq_base"],
    }
    settings = {
        "layer_types": layer_types(sizes["attention.sliding_window_pattern"]),
        "intermediate_size": hidden[0],
        "use_double_wide_mlp": hidden[-1] > hidden[0],
        "head_dim": sizes["attention.key_length_swa"],
        "global_head_dim": sizes["attention.key_length"],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": "expert_count" in sizes,
        "num_kv_shared_layers": sizes["attention.shared_kv_layers"],
        "vocab_size_per_layer_input": sizes["vocab_size"],
        "hidden_size_per_layer_input": sizes["embedding_length_per_layer_input"],
        "final_logit_softcapping": sizes["final_logit_softcapping"],
        "enable_moe_block": "expert_count" in sizes,
        "num_experts": sizes.get("expert_count"),
        "top_k_experts": sizes.get("expert_used_count"),
        "moe_intermediate_size": sizes.get("expert_feed_forward_length"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": sizes["rope.freq_base_swa"]},
            "full_attention": global_rope,
        },
    }
    return "gemma4_text", GEMMA4_NAMES, settings


def qwen35(sizes, tensors):
    key_heads, value_heads, size = (
        sizes[f"ssm.{key}"] for key in ("group_count", "time_step_rank", "state_size")
    )

    def by_key_head(values):
        """In GGUF the key heads take turns. Transformers keeps the value heads of each together."""
        return values.reshape(value_heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(values.shape)

    for name, values in list(tensors.items()):
        block, kind = re.fullmatch(r"(blk\.\d+\.)?(.*?)(?:\.weight|\.bias)?", name).groups()
        if kind.endswith("norm") and kind != "ssm_norm":
            tensors[name] = values - 1
        elif kind in ("attn_qkv", "ssm_conv1d"):
            mixed = np.concatenate(
                [values[: 2 * key_heads * size], by_key_head(values[2 * key_heads * size :])]
            )
            tensors[name] = mixed[:, None] if kind == "ssm_conv1d" else mixed
        elif kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
            tensors[name] = by_key_head(values)
        elif kind == "ssm_out":
            tensors[name] = by_key_head(values.T).T
        elif kind == "ssm_a":
            tensors[f"{block}log_rates.weight"] = np.log(-by_key_head(values))
        elif kind == "ffn_gate_inp_shexp":
            tensors[name] = values[None]
        elif kind == "ffn_gate_exps":
            tensors[f"{block}ffn_gate_up_exps.weight"] = np.hstack(
                [values, tensors[f"{block}ffn_up_exps.weight"]]
            )
    recurrent = [f"blk.{index}.ssm_a" in tensors for index in range(sizes["block_count"])]
    settings = {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": sizes["ssm.conv_kernel"],
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "rope_parameters": rope_parameters(sizes, tensors)
        | {
            "partial_rotary_factor": sizes["rope.dimension_count"] / head_size(sizes),
            "mrope_section": sizes["rope.dimension_sections"][:3],
        },
    }
    if "expert_count" not in sizes:
        return "qwen3_5_text", QWEN35_NAMES, settings
    experts = {
        "num_experts": sizes["expert_count"],
        "num_experts_per_tok": sizes["expert_used_count"],
        "moe_intermediate_size": sizes["expert_feed_forward_length"],
        "shared_expert_intermediate_size": sizes["expert_shared_feed_forward_length"],
    }
    return "qwen3_5_moe_text", QWEN35_NAMES, settings | experts


def lfm2(sizes, tensors):
    tensors |= {name: values[:, None] for name, values in tensors.items() if "shortconv.conv" in name}
    kv_heads = sizes["attention.head_count_kv"]
    settings = {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": sizes["shortconv.l_cache"],
        "norm_eps": sizes["attention.layer_norm_rms_epsilon"],
        "block_auto_adjust_ff_dim": False,
    }
    return "lfm2", LFM2_NAMES, settings


def with_halves_paired(model_type):
    """For families whose GGUF files reorder each head's rows, so that RoPE turns adjacent elements."""

    def family(sizes, tensors):
        for name in [name for name in tensors if re.search(r"attn_[qk]\.", name)]:
            heads = tensors[name].reshape(-1, head_size(sizes) // 2, 2, *tensors[name].shape[1:])
            tensors[name] = heads.swapaxes(1, 2).reshape(tensors[name].shape)
        return model_type, {}, {"mlp_bias": "blk.0.ffn_up.bias" in tensors}

    return family


# Each gives the model type, its own tensor names and its own settings. It may add to the tensors.
FAMILIES = {
    "llama": with_halves_paired("llama"),
    "smollm3": with_halves_paired("smollm3"),
    "mistral3": with_halves_paired("ministral3"),
    "qwen3": lambda sizes, tensors: ("qwen3", {}, {}),
    "phi3": phi3,
    "gpt-oss": gpt_oss,
    "gemma4": gemma4,
    "qwen35": qwen35,
    "qwen35moe": qwen35,
    "lfm2": lfm2,
}


def transformers_model(case, changes=None):
    metadata, tensors = describe(case, changes)
    architecture = metadata["general.architecture"]
    sizes = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    model_type, names, own = FAMILIES[architecture](sizes, tensors)
    settings = {
        "vocab_size": sizes["vocab_size"],
        "hidden_size": sizes["embedding_length"],
        "intermediate_size": sizes["feed_forward_length"],
        "num_hidden_layers": sizes["block_count"],
        "num_attention_heads": sizes["attention.head_count"],
        "num_key_value_heads": sizes["attention.head_count_kv"],
        "head_dim": head_size(sizes),
        "max_position_embeddings": sizes["context_length"],
        "rms_norm_eps": sizes["attention.layer_norm_rms_epsilon"],
        "sliding_window": sizes.get("attention.sliding_window"),
        "rope_parameters": rope_parameters(sizes, tensors),
        "tie_word_embeddings": False,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    config = transformers.AutoConfig.for_model(model_type, **settings | own)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tensors.setdefault("output.weight", tensors["token_embd.weight"])

    def tensor_for(parameter):
        layer, name, suffix = re.fullmatch(
            r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", parameter
        ).groups()
        ours = (NAMES | names)[name]
        ours += "" if "." in ours else suffix or ".weight"
        return torch.tensor(tensors[f"blk.{layer}.{ours}" if layer else ours].copy())

    model.load_state_dict({parameter: tensor_for(parameter) for parameter in model.state_dict()})
    return model.eval()


def transformers_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
