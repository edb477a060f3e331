"""The hyperparameters and tensors of the llama and qwen families, under GGUF's names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.files.stream import Bytes, TensorStream
from rowloom.codegen.huggingface.rope import convert_rope
from rowloom.codegen.huggingface.settings import Settings
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.text.tokenizer import MAX_VOCABULARY


@dataclass(frozen=True)
class Family:
    architecture: str
    biased: tuple[str, ...] = ()  # the projections whose bias llama.cpp applies
    head_norms: bool = False
    experts: str | None = None  # the module that holds the router and the experts
    feed_forward: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


MAX_HEAD_SIZE = 1 << 12
QKV = ("attn_q", "attn_k", "attn_v")
LLAMA = Family("llama", biased=(*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"))
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": replace(LLAMA, experts="block_sparse_moe", feed_forward=("w1", "w3", "w2")),
    "qwen2": Family("qwen2", biased=QKV),
    "qwen3": Family("qwen3", head_norms=True),
    "qwen3_moe": Family("qwen3moe", head_norms=True, experts="mlp"),
}
IMPLEMENTED: dict[str, object] = {
    "quantization_config": None,
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "use_sliding_window": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


class Network:
    """What config.json says of a model. Making one refuses whatever the GGUF file could not express."""

    def __init__(self, config: Settings) -> None:
        model_type = config.text("model_type")
        if model_type not in FAMILIES:
            raise RowloomError(
                f"convert does not know the model type {model_type!r} of {config.origin}; it reads "
                f"{', '.join(FAMILIES)}, and llama.cpp's convert_hf_to_gguf.py reads more"
            )
        config.require(IMPLEMENTED)
        if model_type == "qwen3_moe" and not config.get("norm_topk_prob"):
            raise config.unsupported("norm_topk_prob")
        self.config, self.family = config, FAMILIES[model_type]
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
        self.inner_width = config.count("intermediate_size")
        self.rope_keys, self.rope_tensors = convert_rope(config, self.family.architecture, self.head_size)

    def metadata(self) -> Metadata:
        config = self.config
        context = config.count("max_position_embeddings")
        if config.get("model_type") in ("mistral", "mixtral"):
            # The llama architecture has no sliding window, and is exact for as long as the window is.
            context = min(context, config.count("sliding_window", context))
        counts = {
            "block_count": config.count("num_hidden_layers"),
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
        return self.config.count("num_local_experts", self.config.get("num_experts"))

    @property
    def expert_width(self) -> int:
        return self.config.count("moe_intermediate_size", self.inner_width)

    def tensors(self, weights: dict[str, TensorStream]) -> list[TensorStream]:
        """Every weight under its GGUF name. One that is missing, misshapen or left over is an error."""
        unused = {name: tensor for name, tensor in weights.items() if not name.endswith(".inv_freq")}
        table = (self.width, self.vocabulary_size)
        tensors = [*self.rope_tensors, _take(unused, "model.embed_tokens.weight", "token_embd.weight", table)]
        for layer in range(self.config.count("num_hidden_layers")):
            tensors += self._layer(unused, f"model.layers.{layer}", f"blk.{layer}")
        tensors.append(_take(unused, "model.norm.weight", "output_norm.weight", (self.width,)))
        if "lm_head.weight" in unused or not self.config.flag("tie_word_embeddings", False):
            tensors.append(_take(unused, "lm_head.weight", "output.weight", table))
        if unused:
            raise RowloomError(
                f"the tensor {min(unused)} has no place in the {self.family.architecture} architecture; "
                "try llama.cpp's convert_hf_to_gguf.py"
            )
        return tensors

    def _layer(self, unused: dict[str, TensorStream], source: str, block: str) -> Iterator[TensorStream]:
        family, width = self.family, self.width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        modules: dict[str, tuple[str, tuple[int, ...]]] = {
            "attn_norm": ("input_layernorm", (width,)),
            "attn_q": ("self_attn.q_proj", (width, queries)),
            "attn_k": ("self_attn.k_proj", (width, keys)),
            "attn_v": ("self_attn.v_proj", (width, keys)),
            "attn_output": ("self_attn.o_proj", (queries, width)),
            "ffn_norm": ("post_attention_layernorm", (width,)),
        }
        if family.head_norms:
            modules |= {f"attn_{x}_norm": (f"self_attn.{x}_norm", (self.head_size,)) for x in "qk"}
        inner = self.expert_width if family.experts else self.inner_width
        shapes = {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
        feed_forward = list(zip(shapes.items(), family.feed_forward, strict=True))
        if family.experts:
            modules["ffn_gate_inp"] = (f"{family.experts}.gate", (width, self.experts))
        else:
            modules |= {name: (f"mlp.{module}", shape) for (name, shape), module in feed_forward}

        for name, (module, shape) in modules.items():
            parts = {"weight": shape}
            if name in family.biased and f"{source}.{module}.bias" in unused:
                parts["bias"] = shape[1:]
            for part, part_shape in parts.items():
                tensor = _take(unused, f"{source}.{module}.{part}", f"{block}.{name}.{part}", part_shape)
                rotated = family.architecture == "llama" and name in ("attn_q", "attn_k")
                yield _pair_rotated_outputs(tensor, self.head_size) if rotated else tensor
        for (name, shape), module in feed_forward if family.experts else ():
            sources = (f"{source}.{family.experts}.experts.{i}.{module}.weight" for i in range(self.experts))
            yield _stack([_take(unused, each, f"{block}.{name}_exps.weight", shape) for each in sources])


def _take(unused: dict[str, TensorStream], source: str, name: str, shape: tuple[int, ...]) -> TensorStream:
    if source not in unused:
        raise RowloomError(f"the weights lack {source}; convert needs a whole causal language model")
    tensor = unused.pop(source)
    if tensor.shape != shape:
        raise RowloomError(
            f"{source} has the shape {tensor.shape[::-1]}, but config.json implies {shape[::-1]}; "
            "use the config.json that came with the weights"
        )
    return replace(tensor, name=name)


def _pair_rotated_outputs(tensor: TensorStream, head_size: int) -> TensorStream:
    """Transformers rotates output i of a head with i + head_size / 2; the llama architecture, with i + 1."""
    is_bias = len(tensor.shape) == 1
    output_bytes = tensor.type.block_bytes if is_bias else tensor.row_bytes

    def read(rows: range) -> AbstractContextManager[Bytes]:
        heads = range(rows.start - rows.start % head_size, rows.stop + -rows.stop % head_size)
        with tensor.read(rows if is_bias else heads) as data:
            paired = data.reshape(-1, 2, head_size // 2, output_bytes).swapaxes(1, 2).flatten()
        return nullcontext(
            paired[(rows.start - heads.start) * tensor.row_bytes :][: len(rows) * tensor.row_bytes]
        )

    return replace(tensor, read=read)


def _stack(experts: list[TensorStream]) -> TensorStream:
    first = experts[0]
    if any(expert.type != first.type for expert in experts):
        raise RowloomError(f"the experts of {first.name} differ in precision; save the model in one")

    def read(rows: range) -> AbstractContextManager[Bytes]:
        expert, start = divmod(rows.start, first.matrix_rows)
        return experts[expert].read(range(start, start + len(rows)))

    return replace(first, shape=(*first.shape, len(experts)), read=read)
