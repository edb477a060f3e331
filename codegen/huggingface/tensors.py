"""A checkpoint's tensors under GGUF's names, and in its order of rows."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from rowloom.codegen.files.stream import Bytes, TensorStream
from rowloom.codegen.huggingface.config import ModelConfig
from rowloom.runtime.errors import RowloomError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What torch.compile and DistributedDataParallel put into the names of a model that they wrap.
WRAPPERS = re.compile(r"\b(_orig_mod|module)\.")


def convert_tensors(config: ModelConfig, weights: dict[str, TensorStream]) -> list[TensorStream]:
    """Every weight under its GGUF name. One that is missing, misshapen or left over is an error."""
    unused = _under_usual_names(config, weights)
    table = (config.width, config.vocabulary_size)
    tensors = [*config.rope_tensors, _take(unused, EMBEDDING, "token_embd.weight", table)]
    for layer in range(config.layers):
        tensors += _layer(config, unused, f"model.layers.{layer}", f"blk.{layer}")
    tensors.append(_take(unused, "model.norm.weight", "output_norm.weight", (config.width,)))
    if HEAD in unused or not config.tied:
        tensors.append(_take(unused, HEAD, "output.weight", table))
    if unused:
        raise RowloomError(
            f"the tensor {min(unused)} has no place in the {config.family.architecture} architecture; "
            "try llama.cpp's convert_hf_to_gguf.py"
        )
    return tensors


def _layer(
    config: ModelConfig, unused: dict[str, TensorStream], source: str, block: str
) -> Iterator[TensorStream]:
    family, width = config.family, config.width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    modules: dict[str, tuple[str, tuple[int, ...]]] = {
        "attn_norm": ("input_layernorm", (width,)),
        "attn_q": ("self_attn.q_proj", (width, queries)),
        "attn_k": ("self_attn.k_proj", (width, keys)),
        "attn_v": ("self_attn.v_proj", (width, keys)),
        "attn_output": ("self_attn.o_proj", (queries, width)),
        "ffn_norm": ("post_attention_layernorm", (width,)),
    }
    if family.head_norms:
        modules |= {f"attn_{x}_norm": (f"self_attn.{x}_norm", (config.head_size,)) for x in "qk"}
    if family.experts:
        modules["ffn_gate_inp"] = (f"{family.experts}.gate", (width, config.experts))
    else:
        modules["ffn_gate"] = ("mlp.gate_proj", (width, config.inner_width))
        modules["ffn_up"] = ("mlp.up_proj", (width, config.inner_width))
        modules["ffn_down"] = ("mlp.down_proj", (config.inner_width, width))

    for name, (module, shape) in modules.items():
        parts = {"weight": shape}
        if name in family.biased and f"{source}.{module}.bias" in unused:
            parts["bias"] = shape[1:]
        for part, part_shape in parts.items():
            tensor = _take(unused, f"{source}.{module}.{part}", f"{block}.{name}.{part}", part_shape)
            rotated = family.architecture == "llama" and name in ("attn_q", "attn_k")
            yield _pair_rotated_outputs(tensor, config.head_size) if rotated else tensor
    if family.experts:
        yield from _experts(config, unused, f"{source}.{family.experts}.experts", block)


def _experts(
    config: ModelConfig, unused: dict[str, TensorStream], source: str, block: str
) -> list[TensorStream]:
    """The gate, up and down projections, each with the matrices of all experts."""
    width, inner, count = config.width, config.expert_width, config.experts
    gate, up, down = (f"{block}.ffn_{part}_exps.weight" for part in ("gate", "up", "down"))
    if f"{source}.gate_up_proj" in unused:  # as Transformers 5 holds them in memory
        fused = _take(unused, f"{source}.gate_up_proj", gate, (width, 2 * inner, count))
        return [
            _half_of_each_expert(fused, gate, 0),
            _half_of_each_expert(fused, up, 1),
            _take(unused, f"{source}.down_proj", down, (inner, width, count)),
        ]
    shapes = {gate: (width, inner), up: (width, inner), down: (inner, width)}
    return [
        _stack([_take(unused, f"{source}.{expert}.{module}.weight", name, shape) for expert in range(count)])
        for (name, shape), module in zip(shapes.items(), config.family.expert_modules, strict=True)
    ]


def _half_of_each_expert(fused: TensorStream, name: str, half: int) -> TensorStream:
    half_rows = fused.matrix_rows // 2

    def read(rows: range) -> AbstractContextManager[Bytes]:
        expert, row = divmod(rows.start, half_rows)
        start = (2 * expert + half) * half_rows + row
        return fused.read(range(start, start + len(rows)))

    return replace(fused, name=name, shape=(fused.cols, half_rows, fused.matrices), read=read)


def _under_usual_names(config: ModelConfig, weights: dict[str, TensorStream]) -> dict[str, TensorStream]:
    """The names that save_pretrained gives the weights of a causal language model."""
    usual: dict[str, TensorStream] = {}
    for saved_name, tensor in weights.items():
        name = WRAPPERS.sub("", saved_name)
        if name.startswith(("embed_tokens.", "layers.", "norm.")):  # saved without its head
            name = f"model.{name}"
        if config.family.experts:  # Transformers 5 has the experts of every family in `mlp`
            name = name.replace(".mlp.", f".{config.family.experts}.")
        if name in usual:
            raise RowloomError(
                f"the weights hold both {usual[name].name} and {saved_name}; save the model again"
            )
        if not name.endswith(".inv_freq"):
            usual[name] = tensor
    if config.tied and EMBEDDING not in usual and HEAD in usual:  # safetensors keeps either of the two
        usual[EMBEDDING] = usual.pop(HEAD)
    return usual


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
