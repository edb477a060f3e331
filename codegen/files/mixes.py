"""Mixes: a type for most of a model's matrices, and rules that give some of them another.

The mixes that llama-quantize has follow its rules, and those of ik_llama.cpp's types follow that one's.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.model_outline import ModelOutline, Site
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.files.writable import laid_out_like, writable_type
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME, TensorType


@dataclass(frozen=True)
class Rule:
    tensors: str  # a pattern for their names. A tied embedding goes by the name of the output.
    type: str
    applies: Callable[[Site], bool] = lambda _: True
    why: str = "raised by the mix"


@dataclass(frozen=True)
class Mix:
    type: TensorType
    file_type: int | None  # as general.file_type
    rules: Sequence[Rule]  # the first that applies counts

    def choose(self, tensor: TensorStream, model: ModelOutline) -> TypeChoice:
        for rule in self.rules:
            if re.search(rule.tensors, model.role_name(tensor)) and rule.applies(
                model.site(tensor, rule.tensors)
            ):
                kind = laid_out_like(self.type, TYPES_BY_NAME[rule.type])
                return TypeChoice(tensor, kind, rule.why if kind != self.type else "")
        return TypeChoice(tensor, self.type)


OUTPUT, EMBEDDING = r"^output\.weight", r"^(per_layer_)?token_embd\.weight"
KEYS, MIXING = r"attn_k\.weight", r"attn_output\.weight"
VALUES, ONLY_VALUES = r"attn_(v|qkv|qkv_gate|kv_b)\.weight", r"attn_v\.weight"
DOWN = "ffn_down"


def _output(type: str, applies: Callable[[Site], bool] = lambda _: True) -> Rule:
    return Rule(OUTPUT, type, applies, "the output needs more bits")


def _beside_experts(tensors: str, type: str, counts: range) -> Rule:
    return Rule(tensors, type, lambda site: site.model.experts in counts, "small beside the experts")


def _first(count: int) -> Callable[[Site], bool]:
    return lambda site: site.index < count


def _first_eighth(site: Site) -> bool:
    return site.index < site.count // 8


def _unguided_first_eighth(site: Site) -> bool:
    return _first_eighth(site) and not site.model.guided


def _sensitive(site: Site) -> bool:
    """The first and the last eighth of the layers, and every third between."""
    eighth = site.count // 8
    return site.index < eighth or site.index >= 7 * site.count // 8 or (site.index - eighth) % 3 == 2


def _shared_by(heads: int) -> Callable[[Site], bool]:
    """Values that so many heads share are small, and their errors reach all of those heads."""
    return lambda site: site.model.heads_per_value >= heads


def _is_70b(site: Site) -> bool:
    return site.model.is_70b


def _is_tied(site: Site) -> bool:
    return site.model.tied


EIGHT, FOUR_OR_MORE = range(8, 9), range(4, 1 << 32)
_WIDE_OUTPUT = _output("Q8_0", lambda site: site.tensor.cols % 256 > 0)
# For types of under 8 bits that have no rules of their own, users' formats among them.
_USUAL = (_output("Q6_K"), _beside_experts(r"attn_[kv]\.weight$", "Q8_0", FOUR_OR_MORE))

_LIKE_A_TIED_OUTPUT = Rule(r"^per_layer_token_embd\.weight", "Q6_K", _is_tied)
_LLAMA = (
    _WIDE_OUTPUT,
    _output("Q6_K"),
    _LIKE_A_TIED_OUTPUT,
    _beside_experts(f"{VALUES}|{KEYS}", "Q8_0", EIGHT),
)
_MIXING_BESIDE_EIGHT = _beside_experts(MIXING, "Q5_K", EIGHT)
_VALUES_OF_70B = Rule(VALUES, "Q5_K", _is_70b)
_FOUR_BITS_OR_FEWER = (*_LLAMA, _MIXING_BESIDE_EIGHT, _VALUES_OF_70B)
_MORE_BITS = (Rule(VALUES, "Q6_K", _sensitive), Rule(DOWN, "Q6_K", _sensitive))
_TERNARY = (*_LLAMA, Rule(EMBEDDING, "Q4_K"))

_IK = (_WIDE_OUTPUT, _beside_experts(f"{ONLY_VALUES}|attn_k", "Q8_0", FOUR_OR_MORE))
_IK_MIXING = _beside_experts(MIXING, "Q5_K", FOUR_OR_MORE)
_IK_NARROW_OUTPUT = (_output("IQ4_K", _is_tied), _output("Q5_K"))
_IK_MIDDLE_OUTPUT = (_output("IQ5_K", _is_tied), _output("Q6_K"))

# The main type, general.file_type if it is not that type's own, and the rules.
_MIXES: dict[str, tuple[str, int | None, Sequence[Rule]]] = {
    "Q2_K": ("Q2_K", None, (
        *_FOUR_BITS_OR_FEWER, Rule(VALUES, "Q4_K", _shared_by(4)), Rule(f"{VALUES}|{MIXING}|{DOWN}", "Q3_K"),
    )),
    "Q2_K_S": ("Q2_K", 21, (
        *_LLAMA, _VALUES_OF_70B, Rule(VALUES, "Q4_K", _shared_by(4)), Rule(DOWN, "Q4_K", _first_eighth),
    )),
    "Q3_K_S": ("Q3_K", 11, _FOUR_BITS_OR_FEWER),
    "Q3_K_M": ("Q3_K", None, (
        *_FOUR_BITS_OR_FEWER, Rule(VALUES, "Q5_K", _first(2)),
        Rule(DOWN, "Q5_K", lambda site: site.index < site.count // 16),
        Rule(f"{VALUES}|{MIXING}|{DOWN}", "Q4_K"),
    )),
    "Q3_K_L": ("Q3_K", 13, (
        *_LLAMA, _beside_experts(MIXING, "Q3_K", EIGHT), Rule(f"{VALUES}|{MIXING}|{DOWN}", "Q5_K"),
    )),
    "Q4_K_S": ("Q4_K", 14, (
        *_FOUR_BITS_OR_FEWER, Rule(VALUES, "Q5_K", _first(4)), Rule(DOWN, "Q5_K", _first_eighth),
    )),
    "Q4_K_M": ("Q4_K", None, (*_LLAMA, *_MORE_BITS, _MIXING_BESIDE_EIGHT, _VALUES_OF_70B)),
    "Q5_K_S": ("Q5_K", 16, _LLAMA),
    "Q5_K_M": ("Q5_K", None, (*_LLAMA, *_MORE_BITS)),
    "Q6_K": ("Q6_K", None, _LLAMA),
    "Q4_1": ("Q4_1", None, _LLAMA),
    "Q5_1": ("Q5_1", None, _LLAMA),
    "IQ4_XS": ("IQ4_XS", None, (
        *_LLAMA, _MIXING_BESIDE_EIGHT, Rule(VALUES, "Q5_K", _shared_by(4)),
        Rule(DOWN, "Q5_K", _unguided_first_eighth),
    )),
    "Q1_0": ("Q1_0", None, _LLAMA),
    "Q2_0": ("Q2_0", None, _TERNARY),
    "TQ2_0": ("TQ2_0", None, _TERNARY),
    "MXFP4_MOE": ("MXFP4", None, (Rule(r"_(ch)?exps\.", "MXFP4"), Rule("", "Q8_0", why="not an expert"))),
    "IQ2_BN": ("IQ2_BN", None, (*_IK, _output("Q6_K"), Rule(EMBEDDING, "IQ4_NL"))),
    "IQ2_KS": ("IQ2_KS", None, (
        _WIDE_OUTPUT, *_IK_NARROW_OUTPUT, _IK_MIXING,
        Rule(ONLY_VALUES, "IQ4_K", lambda site: max(site.model.heads_per_value, site.model.experts) >= 4),
        Rule(ONLY_VALUES, "IQ3_K", lambda site: max(site.model.heads_per_value, site.model.experts) >= 2),
        Rule(ONLY_VALUES, "Q2_K"), _beside_experts("attn_[kq]", "Q4_K", range(8, 1 << 32)),
        Rule(r"attn_qkv\.weight", "IQ2_K"), Rule(DOWN, "Q2_K", _first_eighth),
    )),
    "IQ2_K": ("IQ2_K", None, (
        *_IK, *_IK_NARROW_OUTPUT, _IK_MIXING, Rule(ONLY_VALUES, "IQ4_K", _shared_by(2)),
        Rule(f"{ONLY_VALUES}|{MIXING}", "IQ3_K"),
    )),
    "IQ3_KS": ("IQ3_KS", None, (
        *_IK, *_IK_NARROW_OUTPUT, _IK_MIXING, Rule(ONLY_VALUES, "IQ4_KS", _shared_by(2)),
    )),
    "IQ3_K": ("IQ3_K", None, (
        *_IK, *_IK_NARROW_OUTPUT, _IK_MIXING, Rule(ONLY_VALUES, "IQ5_K", _is_70b),
        Rule(ONLY_VALUES, "IQ4_K", _shared_by(2)),
    )),
    "IQ3_KL": ("IQ3_K", 146, (
        *_IK, *_IK_MIDDLE_OUTPUT, _IK_MIXING, Rule(ONLY_VALUES, "IQ5_K", _shared_by(2)),
        Rule(ONLY_VALUES, "IQ4_K"), Rule(MIXING, "IQ4_KS"),
        *(Rule(matrices, "IQ4_KS", _sensitive) for matrices in (DOWN, "ffn_gate(?!_inp)", "ffn_up")),
    )),
    "IQ4_KS": ("IQ4_KS", None, (
        *_IK, *_IK_MIDDLE_OUTPUT, _IK_MIXING, Rule(ONLY_VALUES, "IQ5_K", _shared_by(2)),
        Rule(DOWN, "Q5_K", _unguided_first_eighth),
    )),
    "IQ4_K": ("IQ4_K", None, (*_IK, _output("Q6_K"), _IK_MIXING, Rule(ONLY_VALUES, "IQ5_K", _shared_by(2)))),
    "IQ5_KS": ("IQ5_KS", None, (*_IK, _output("Q6_K"), _IK_MIXING)),
    "IQ5_K": ("IQ5_K", None, (*_IK, _output("Q6_K"))),
    "IQ6_K": ("IQ6_K", None, _IK),
}  # fmt: skip
_MIXES |= {name: _MIXES[f"{name}_M"] for name in ("Q3_K", "Q4_K", "Q5_K")}

# The peers' names for mixes of grid types, where no type has that name.
_GRID_MIXES = ("IQ2_M", "IQ3_XS", "IQ3_M", "IQ2_M_R4")


def find_mix(name: str) -> Mix:
    """By its name or its main type's, in any case. An interleaved type takes the rules of its base type."""
    if name.upper() in _GRID_MIXES:
        peer = "ik_llama.cpp" if name.upper().endswith("_R4") else "llama.cpp"
        raise RowloomError(
            f"cannot quantize to {name.upper()}, since its codes pick rows of a grid; "
            f"use {peer}'s llama-quantize"
        )
    if name.upper() in _MIXES:
        main, file_type, rules = _MIXES[name.upper()]
        return Mix(TYPES_BY_NAME[main], file_type or TYPES_BY_NAME[main].file_type, rules)
    kind = writable_type(name)
    if kind.base in _MIXES:
        return replace(find_mix(kind.base), type=kind, file_type=kind.file_type)
    return Mix(kind, kind.file_type, _USUAL if kind.block_bytes < kind.block_columns else ())
