"""What a model does with a tensor, as far as that limits the types that it may take.

GGUF says so only in the tensor's name. The names and their uses are llama.cpp's.
"""

import re

from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.gguf.tensor_types import TensorType

INTEGERS = ("I8", "I16", "I32", "I64")

# Runtimes fetch single rows of these, which an interleaved type cannot give.
READ_BY_ROW = re.compile(
    r"(^|\.)(\w*token_embd|embed_tokens|value_embd|mask_embd|ffn_exp_embd|markov_w1"
    r"|selector_(predecessor|successor))\.weight$"
)

# Weights of two or more dimensions that stay as they are. A pattern matches whole dotted parts at the
# end of a name, so `shortconv.conv` is a convolution and `shortconv.in_proj` is not.
_KEPT = {
    "a norm": r"\w*norm(_\d|_exps)?|ple_norm_\w+",
    "a router": r"ffn_gate_inp(_shexp)?|ffn_gate_tid2eid|ffn_router_\w+|indexer\.[qk]_proj",
    "a convolution": (
        r"\w*conv(\d*|\dd|_dw|_grp|_base|_exp|_pwl)|\w*conv[12]d_\w+|convnext\.\d+\.dw"
        r"|patch_embd\w*|patch_merger|sam\.(neck|net_\d)"
    ),
    "a position table": r"position_embd|pos_embd|token_types|rel_pos\w*|\w*attn_rel_b|\w+_compressor_ape",
    "a codebook": r"rvq\.codebook|a\.code_embd|wav\.quant\..+|masked_embd_\w+",
    "applied element by element": (
        r"time_mix_(first|decay|[wva]0|lerp_\w+)|engram_gate|stream_embd|lilicorr\.(slot|rank)_embedding"
    ),
    "small, and steers a whole layer": (
        r"time_mix_([wvag][12]|decay_w[12])|altup\w*|laurel\w*|per_layer_model_proj"
    ),
}
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_HYPER_CONNECTIONS = r"(output_)?hc_\w+"
_INKLING = r"\w+_clip|\w+_res_query|attn_rel_bias|loop_\w+"
# Other architectures have tensors of some of these names too, and round them.
_KEPT_IN_ARCHITECTURE = {
    "glm5-next": (
        rf"{_HYPER_CONNECTIONS}|{_INDEXER}|indexer_compressor_gate|ssm_([fg]_[ab]|beta)"
        r"|attn_(kv_a_mqa|[kv]_b)"
    ),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate|mudd_\w+",
    "metis16": rf"{_HYPER_CONNECTIONS}|depth_mem_\w+|cont_\w+|attn_pass_lora\w*|ffn_exp_embd",
    "vllm-decision2": r"decision\..+",
    "xing4_0": _HYPER_CONNECTIONS,
}
# On AVX-512, ik_llama.cpp multiplies two groups of rows at a time.
PAIRED_IN_IK = frozenset(
    ["Q4_0_R8", "Q8_0_R8", "MXFP4_R8", "Q5_0_R4", "Q6_0_R4", "IQ4_NL_R4", "Q4_K_R4", "Q5_K_R4", "IQ2_BN_R4"]
)


def why_untouched(tensor: TensorStream, architecture: str) -> str:
    """Empty for a weight matrix, whose type may change."""
    if tensor.matrix_rows * tensor.matrices == 1 or not tensor.name.endswith("weight"):
        return "not a weight matrix"
    if tensor.type.name in INTEGERS:
        return "a table of integers"
    kept = dict(_KEPT)
    if architecture in _KEPT_IN_ARCHITECTURE:
        kept[f"too sensitive in {architecture}"] = _KEPT_IN_ARCHITECTURE[architecture]
    for role, pattern in kept.items():
        if _is_named(pattern, tensor.name):
            return role
    return ""


def is_convolution(name: str) -> bool:
    return _is_named(_KEPT["a convolution"], name)


def _is_named(pattern: str, name: str) -> bool:
    return bool(re.search(rf"(^|\.)({pattern})(\.\d+)?\.weight$", name))


def holds_experts(tensor: TensorStream) -> bool:
    return tensor.name.endswith("exps.weight")


def why_not_interleaved(tensor: TensorStream, kind: TensorType) -> str:
    """Empty if the tensor can take the interleaved type `kind`."""
    if READ_BY_ROW.search(tensor.name):
        return "read one row at a time"
    if tensor.matrix_rows % kind.interleave:
        return f"rows are no multiple of {kind.interleave}"
    if kind.name in PAIRED_IN_IK and tensor.matrix_rows > 32 and tensor.matrix_rows % (2 * kind.interleave):
        return f"ik_llama.cpp aborts unless rows are a multiple of {2 * kind.interleave}"
    columns = max(kind.block_columns, 32)  # kernels take no fewer at a time
    return f"columns are no multiple of {columns}" if tensor.cols % columns else ""
