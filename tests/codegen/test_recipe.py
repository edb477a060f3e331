import numpy as np
import pytest

from rowloom.codegen.files.model_outline import ModelOutline
from rowloom.codegen.files.patterns import split_list
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.quantize import Recipe
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import tensor_type

MODEL = {"token_embd": (256, 64), "blk.0.attn_v": (256, 64), "blk.0.ffn_up": (256, 64), "output": (256, 64)}


def choices(recipe, shapes, source="BF16", architecture="llama", guided=False, **counts):
    tensors = [
        TensorStream(f"{name}.weight", tensor_type(source), shape, None) for name, shape in shapes.items()
    ]
    metadata = {f"{architecture}.attention.{key}": np.uint32(count) for key, count in counts.items()}
    return recipe.choose(ModelOutline(tensors, metadata | {"general.architecture": architecture}, guided))


def types(recipe, shapes=MODEL, *arguments, **options):
    return " ".join(choice.type.name for choice in choices(recipe, shapes, *arguments, **options))


@pytest.mark.parametrize(
    "recipe, expected",
    [
        (Recipe("q4_0"), "Q4_0 Q4_0 Q4_0 Q6_K"),
        (Recipe("Q6_0_R4"), "Q6_0 Q6_0_R4 Q6_0_R4 Q6_K_R4"),
        (Recipe("Q8_0_R8"), "Q8_0 Q8_0_R8 Q8_0_R8 Q8_0_R8"),
        (Recipe("Q8_K_R16"), "Q8_0 Q8_K_R16 Q8_K_R16 Q8_K_R16"),
        (Recipe("BF16_R16"), "BF16 BF16_R16 BF16_R16 BF16_R16"),
        (Recipe("q4_k"), "Q4_K Q6_K Q4_K Q6_K"),
        (Recipe("Q4_K_R4"), "Q4_K Q6_K_R4 Q4_K_R4 Q6_K_R4"),
        (Recipe("Q4_K_M", pure=True), "Q4_K Q4_K Q4_K Q4_K"),
        (Recipe("IQ2_K"), "IQ2_K IQ3_K IQ2_K Q5_K"),
        (Recipe("Q4_0", pure=True), "Q4_0 Q4_0 Q4_0 Q4_0"),
        (Recipe("Q4_0", leave_output_tensor=True), "Q4_0 Q4_0 Q4_0 BF16"),
        (Recipe("Q4_0", "f16", "Q8_0_R8"), "Q8_0 Q4_0 Q4_0 F16"),
        (Recipe("Q4_0", tensor_types=["attn_v=q8_0", r"blk\.0=Q5_0"]), "Q4_0 Q8_0 Q5_0 Q6_K"),
    ],
)
def test_chooses_types(recipe, expected):
    assert types(recipe) == expected


def test_a_tied_embedding_takes_the_type_of_an_output():
    assert types(Recipe("Q4_0_R8"), {"token_embd": (256, 64)}) == "Q6_K"
    assert types(Recipe("Q4_0_R8"), {"token_embd": (576, 64)}) == "Q8_0"
    assert types(Recipe("Q4_0", output_tensor_type="Q5_0"), {"token_embd": (256, 64)}) == "Q5_0"


def test_falls_back_where_a_shape_does_not_fit():
    shapes = {"a": (256, 13), "b": (96, 64), "c": (40, 64), "d": (256, 4, 8), "e": (256, 40), "f": (256,)}
    assert types(Recipe("Q4_0_R8"), shapes) == "Q4_0 Q4_0_R8 BF16 Q4_0 Q4_0 BF16"
    assert types(Recipe("Q8_K_R8"), shapes) == "Q8_0 Q8_0_R8 BF16 Q8_0 Q8_K_R8 BF16"


def test_spares_the_router_and_attention_of_an_expert_model():
    shapes = {"blk.0.ffn_gate_inp": (256, 8), "blk.0.ffn_up_exps": (256, 16, 8), "blk.0.attn_k": (256, 64)}
    assert types(Recipe("Q4_0_R8"), shapes, "F32") == "F32 Q4_0_R8 Q8_0_R8"


def test_rounds_twice_only_when_allowed():
    with pytest.raises(RowloomError, match="already Q8_0.*--allow-requantize"):
        types(Recipe("Q4_0"), source="Q8_0")
    assert types(Recipe("Q4_0", allow_requantize=True), source="Q8_0") == "Q4_0 Q4_0 Q4_0 Q6_K"
    assert types(Recipe("Q8_0_R8"), source="Q8_0") == "Q8_0 Q8_0_R8 Q8_0_R8 Q8_0_R8"


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"type": "IQ2_XS"}, "IQ2_XS, since its codes pick rows of a grid.*; use llama.cpp's llama-quantize"),
        ({"type": "iq3_m"}, "IQ3_M, since .*; use llama.cpp's llama-quantize"),
        ({"type": "IQ2_KT"}, "trellis; use ik_llama.cpp's llama-quantize"),
        ({"type": "IQ4_KSS"}, "follow from the others; use ik_llama.cpp's llama-quantize"),
        ({"type": "TQ1_0"}, "digits of one byte"),
        ({"type": "Q4_K_W16"}, "cannot quantize to Q4_K_W16"),
        ({"type": "Q4_K_XL"}, "cannot quantize to Q4_K_XL; `codegen quantize --help` lists"),
        ({"type": "Q4_0", "output_tensor_type": "Q4_K_M"}, "cannot quantize to Q4_K_M"),
        ({"type": "Q4_0", "output_tensor_type": "IQ2_XXS"}, "cannot quantize to IQ2_XXS"),
        ({"type": "Q4_0", "tensor_types": ["attn_v"]}, "PATTERN=TYPE"),
        ({"type": "Q4_0", "tensor_types": ["(=Q8_0"]}, "no regular expression"),
        ({"type": "Q4_0", "tensor_types": ["atn_v=Q8_0"]}, "matches 'atn_v'"),
    ],
)
def test_refuses(settings, cause):
    with pytest.raises(RowloomError, match=cause):
        types(Recipe(**settings))


def test_a_comma_within_a_repetition_separates_nothing():
    assert split_list([r"blk\.\d{1,2},attn", "ffn"]) == [r"blk\.\d{1,2}", "attn", "ffn"]


def test_only_experts_count_as_experts():
    assert types(Recipe("Q4_0"), {"blk.0.attn_k_b": (256, 16, 8), "blk.0.attn_k": (256, 64)}) == "Q4_0 Q4_0"


def test_the_embedding_type_covers_embeddings_for_each_layer():
    shapes = {"per_layer_token_embd": (256, 64), "output": (256, 64)}
    assert types(Recipe("Q4_0", token_embedding_type="Q8_0"), shapes) == "Q8_0 Q6_K"


def test_the_experts_of_gpt_oss_stay_in_mxfp4_unless_asked():
    experts = {"blk.0.ffn_up_exps": (256, 16, 8)}
    assert types(Recipe("Q8_0"), experts, "MXFP4", "gpt-oss") == "MXFP4"
    assert types(Recipe("Q8_0_R8"), experts, "MXFP4", "gpt-oss") == "MXFP4_R8"
    assert types(Recipe("Q8_0", allow_requantize=True), experts, "MXFP4", "gpt-oss") == "Q8_0"


@pytest.mark.parametrize("matrix", ["attn_v", "ffn_down"])
def test_q4_k_m_raises_the_layers_that_llama_quantize_does(matrix):
    shapes = {f"blk.{layer}.{matrix}": (256, 64) for layer in sorted(range(24), key=str)}
    raised = [each.tensor.name for each in choices(Recipe("Q4_K_M"), shapes) if each.type.name == "Q6_K"]
    assert sorted(int(name.split(".")[1]) for name in raised) == [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]


def test_a_mix_follows_the_heads_and_the_importance_matrix():
    values, down = {"blk.0.attn_v": (256, 64)}, {f"blk.{layer}.ffn_down": (256, 64) for layer in range(8)}
    assert types(Recipe("Q2_K"), values, head_count=8, head_count_kv=4) == "Q3_K"
    assert types(Recipe("Q2_K"), values, head_count=8, head_count_kv=2) == "Q4_K"
    assert types(Recipe("IQ4_XS"), down).startswith("Q5_K IQ4_XS")
    assert types(Recipe("IQ4_XS"), down, guided=True).startswith("IQ4_XS IQ4_XS")


@pytest.mark.parametrize(
    "name, expected",
    [
        ("Q3_K_S", "Q4_0"),
        ("Q4_K_M", "Q5_0"),
        ("Q5_K_R4", "Q5_1"),
        ("IQ4_XS_R8", "IQ4_NL_R4"),
        ("Q6_K", "Q8_0"),
    ],
)
def test_rows_that_fill_no_block_get_the_fallback_of_llama_quantize(name, expected):
    assert types(Recipe(name), {"blk.0.ffn_up": (576, 64)}) == expected
