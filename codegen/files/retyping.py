"""Tensor streams in the types that were chosen for them."""

from collections.abc import Sequence

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.imatrix import Floats
from rowloom.codegen.files.quantizers import Quantizers, checked
from rowloom.codegen.files.relayout import base_type, dequantized, kernels_for, repacked
from rowloom.codegen.files.stream import FLOATS, TensorStream


def quantized_tensors(choices: Sequence[TypeChoice], importance: dict[str, Floats]) -> list[TensorStream]:
    """Build the kernels that the choices need, and return the streams that carry them out."""
    tensors = _decoded_or_repacked(choices)
    jobs = [
        (tensor.type.name, choice.type.name, tensor.name in importance)
        for tensor, choice in zip(tensors, choices, strict=True)
        if tensor.type != choice.type
    ]
    if not jobs:
        return tensors
    quantizers = Quantizers(jobs)
    return [
        tensor
        if tensor.type == choice.type
        else quantizers.quantized(tensor, choice.type, importance.get(tensor.name))
        for tensor, choice in zip(tensors, choices, strict=True)
    ]


def _decoded_or_repacked(choices: Sequence[TypeChoice]) -> list[TensorStream]:
    """Each tensor in its chosen type if that takes no rounding, and otherwise in floats."""
    tensors = {
        choice.tensor.name: choice.tensor if choice.changes else checked(choice.tensor) for choice in choices
    }
    if packed := [choice for choice in choices if choice.changes and choice.tensor.type.name not in FLOATS]:
        layouts = [choice.type for choice in packed if _is_lossless(choice)]
        kernels = kernels_for([*layouts, *(choice.tensor.type for choice in packed)])
        for choice in packed:
            tensors[choice.tensor.name] = (
                repacked(choice.tensor, choice.type, kernels)
                if _is_lossless(choice)
                else dequantized(choice.tensor, kernels)
            )
    return list(tensors.values())


def _is_lossless(choice: TypeChoice) -> bool:
    return base_type(choice.tensor.type) == base_type(choice.type)
