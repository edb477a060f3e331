"""The tensor types that can be quantised to, and what takes their place where a tensor does not fit them."""

from functools import cache

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.relayout import base_type
from rowloom.codegen.files.roles import why_not_interleaved
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, TYPES_BY_NAME, TensorType
from rowloom.schedules.formats import FORMATS, Format
from rowloom.schedules.quantizers import Unquantizable
from rowloom.schedules.quantizers.packing import packed_words
from rowloom.schedules.quantizers.structure import ONE_AS_BITS, span_of, structure_of

# Their descriptions leave out something that other runtimes need.
_INCOMPLETE = {
    "NVFP4": "its tensors need scales of their own",
    "Q8_K": "its blocks also hold sums",
    "Q8_KV": "its rows also hold sums",
}
# For rows that fill no block, as llama-quantize chooses, or ik_llama.cpp's for its own types. Otherwise Q8_0.
_FALLBACKS = {
    name: fallback
    for fallback, names in {
        "Q4_0": "Q2_0 TQ2_0 Q2_K Q3_K",
        "IQ4_NL": "IQ4_XS IQ2_K IQ2_KS IQ3_K IQ3_KS IQ4_KS",
        "Q5_0": "Q4_K IQ4_K IQ5_KS",
        "Q5_1": "Q5_K",
        "Q6_0": "IQ5_K",
    }.items()
    for name in names.split()
}
Q8_0 = TYPES_BY_NAME["Q8_0"]


def writable_type(name: str) -> TensorType:
    """By its name in any case. A type that no quantiser follows from is refused, with the way out."""
    kind = TYPES_BY_NAME.get(name.upper())
    if kind is None or kind.name not in FORMATS:
        raise RowloomError(f"cannot quantize to {name}; `codegen quantize --help` lists the types")
    if not (reason := _why_not_writable(FORMATS[kind.name])):
        return kind
    if kind.definition:
        way_out = "change its definition, or write its tensors with a quantiser of your own"
    elif kind.name in ("NVFP4", "F8_E4M3"):
        way_out = "convert a checkpoint of that type with llama.cpp's convert_hf_to_gguf.py"
    else:
        way_out = f"use {'llama.cpp' if kind.mainline else 'ik_llama.cpp'}'s llama-quantize"
    raise RowloomError(f"cannot quantize to {kind.name}, since {reason}; {way_out}")


@cache
def _why_not_writable(format: Format) -> str:
    if format.name in _INCOMPLETE:
        return _INCOMPLETE[format.name]
    try:
        if format.scheme.code:
            structure_of(format)
        elif format.locate("v", 0).kind not in ONE_AS_BITS:
            return "its weights are 8-bit floats with no scale"
        packed_words(format, {name: span_of(format, name) or format.columns for name in format.places})
    except Unquantizable as error:
        return str(error)
    return ""


def laid_out_like(model: TensorType, kind: TensorType) -> TensorType:
    """`kind`, in its interleaved form if `model` is one of ik_llama.cpp's and it has such a form."""
    return INTERLEAVED_FORM.get(kind.name, kind) if model.interleave > 1 and not model.definition else kind


def fitted(choice: TypeChoice) -> TypeChoice:
    """Fall back to the nearest type that the tensor's shape and use allow."""
    tensor, kind = choice.tensor, choice.type
    columns = base_type(kind).block_columns
    if tensor.cols % columns:
        reason = f"columns are no multiple of {columns}"
        if columns > Q8_0.block_columns:
            fallback = TYPES_BY_NAME[_FALLBACKS.get(kind.family, Q8_0.name)]
            return fitted(TypeChoice(tensor, laid_out_like(kind, fallback), reason))
        return TypeChoice(tensor, tensor.type, reason)
    if kind.interleave > 1 and (reason := why_not_interleaved(tensor, kind)):
        return TypeChoice(tensor, base_type(kind) if kind.base else Q8_0, reason)
    return choice
