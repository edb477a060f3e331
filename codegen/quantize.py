"""Quantise the weights of a GGUF file."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rowloom.codegen.files.imatrix import Floats, ImportanceMatrix
from rowloom.codegen.files.metadata import FILE_TYPE, Metadata, stored_metadata
from rowloom.codegen.files.plan import Step
from rowloom.codegen.files.quantizers import Quantizers, checked
from rowloom.codegen.files.recipe import Recipe, base_type
from rowloom.codegen.files.relayout import dequantized, kernels_for, repacked
from rowloom.codegen.files.stream import FLOATS, TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.system.atomic import check_output
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME, TensorType

__all__ = ["Recipe", "quantize", "quantized_tensors", "type_metadata"]


def quantize(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | Recipe,
    *,
    imatrix: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> list[Step]:
    """Write `out` and return what became of each tensor. `recipe` may be just the name of a type."""
    recipe = Recipe(recipe) if isinstance(recipe, str) else recipe
    matrix = ImportanceMatrix.read(Path(imatrix)) if imatrix else None
    with GgufFile.open(source) as file:
        steps = recipe.plan([TensorStream.of_stored(tensor) for tensor in file.tensors.values()])
        if not steps:
            raise RowloomError(f"{source} has no tensors; give a model's file")
        importance = _importance(steps, matrix) if matrix else {}
        if matrix:
            steps = [_with_importance_remark(step, importance) for step in steps]
        if dry_run:
            return steps
        check_output(Path(out), force, [*file.paths, matrix.path] if matrix else file.paths)
        metadata = stored_metadata(file) | type_metadata(recipe.kind)
        if matrix:
            metadata = {
                key: value for key, value in metadata.items() if not key.startswith("quantize.imatrix.")
            }
            metadata |= matrix.metadata()
        write_gguf(Path(out), metadata, quantized_tensors(steps, importance), force, threads)
    return steps


def type_metadata(kind: TensorType) -> Metadata:
    # Q8_K_R16 has no file type of its own.
    label = kind.file_type if kind.file_type is not None else TYPES_BY_NAME["Q8_K_R8"].file_type
    return {FILE_TYPE: np.uint32(label or 0), "general.quantization_version": np.uint32(2)}


def quantized_tensors(steps: Sequence[Step], importance: dict[str, Floats]) -> list[TensorStream]:
    """Build the kernels that the steps need, and return the streams that carry them out."""
    tensors = {step.tensor.name: step.tensor if step.changes else checked(step.tensor) for step in steps}
    if packed := [step for step in steps if step.changes and step.tensor.type.name not in FLOATS]:
        kernels = kernels_for(step.tensor.type for step in packed)
        for step in packed:
            tensors[step.tensor.name] = (
                repacked(step.tensor, step.type, kernels)
                if _is_lossless(step)
                else dequantized(step.tensor, kernels)
            )
    rounded = {step.tensor.name: step.type for step in steps if tensors[step.tensor.name].type != step.type}
    if rounded:
        quantizers = Quantizers(
            (tensors[name].type.name, kind.name, name in importance) for name, kind in rounded.items()
        )
        for name, kind in rounded.items():
            tensors[name] = quantizers.quantized(tensors[name], kind, importance.get(name))
    return list(tensors.values())


def _is_lossless(step: Step) -> bool:
    return base_type(step.tensor.type) == base_type(step.type)


def _importance(steps: Sequence[Step], matrix: ImportanceMatrix) -> dict[str, Floats]:
    found = {step.tensor.name: matrix.importance(step.tensor) for step in steps}
    if all(values is None for values in found.values()):
        raise RowloomError(
            f"{matrix.path} names none of the model's tensors; use an importance matrix of this model"
        )
    return {name: values for name, values in found.items() if values is not None}


def _with_importance_remark(step: Step, importance: dict[str, Floats]) -> Step:
    if not step.changes or step.tensor.name in importance:
        return step
    return Step(
        step.tensor, step.type, "; ".join(filter(None, [step.remark, "not in the importance matrix"]))
    )
