import pytest

from rowloom.codegen.files.roles import why_not_interleaved, why_untouched
from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.gguf.tensor_types import tensor_type

# For each architecture, the tensors that llama-quantize rounds and those that it copies.
ARCHITECTURES = {
    "lfm2": ("blk.0.shortconv.in_proj blk.0.shortconv.out_proj", "blk.0.shortconv.conv"),
    "qwen35moe": (
        "blk.0.attn_qkv blk.0.attn_gate blk.0.ssm_alpha blk.0.ssm_beta blk.0.ssm_out blk.0.nextn.eh_proj",
        "blk.0.ssm_conv1d blk.0.ffn_gate_inp",
    ),
    "gemma4": (
        "per_layer_token_embd blk.0.inp_gate blk.0.proj blk.0.ffn_gate_up_exps",
        "per_layer_model_proj per_layer_proj_norm",
    ),
    "gemma3n": ("blk.0.ffn_gate", "altup_proj blk.0.altup_router blk.0.laurel_l"),
    "mamba": ("blk.0.ssm_in blk.0.ssm_x blk.0.ssm_dt", "blk.0.ssm_conv1d blk.0.ssm_norm"),
    "kimi-linear": ("blk.0.ssm_f_a", "blk.0.ssm_conv1d_q"),
    "rwkv7": ("blk.0.time_mix_value blk.0.time_mix_gate", "blk.0.time_mix_w1 blk.0.time_mix_lerp_fused"),
    "bert": ("token_embd", "position_embd token_types"),
    "t5": ("enc.blk.0.attn_q", "enc.blk.0.attn_rel_b dec.blk.0.cross_attn_rel_b"),
    "wavtokenizer-dec": ("convnext.0.pw1 posnet.2.attn_q", ""),
    "clip": ("a.blk.0.conv_pw1 mm.0", "a.conv1d.1 a.blk.0.conv_dw v.patch_embd v.sam.neck.0 v.sam.net_2"),
    "limite": ("blk.0.attn_q", "blk.0.attn_gate blk.0.mudd_up"),
}


def matrix(name, kind="BF16"):
    return TensorStream(f"{name}.weight", tensor_type(kind), (256, 64), None)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tells_matrices_from_other_weights(architecture):
    rounded, copied = (names.split() for names in ARCHITECTURES[architecture])
    assert [name for name in rounded + copied if why_untouched(matrix(name), architecture)] == copied


def test_integers_are_no_weights():
    assert why_untouched(matrix("blk.0.anything", "I32"), "llama") == "a table of integers"


@pytest.mark.parametrize("name", ["token_embd", "per_layer_token_embd", "blk.9.nextn.embed_tokens"])
def test_a_table_that_is_looked_up_is_not_interleaved(name):
    assert why_not_interleaved(matrix(name), tensor_type("Q8_0_R8")) == "read one row at a time"
    assert not why_not_interleaved(matrix(f"{name}_proj"), tensor_type("Q8_0_R8"))
