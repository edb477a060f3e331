"""Rewrite a GGUF file in the interleaved types, or back, without loss."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rowloom.codegen.files.metadata import FILE_TYPE, Metadata, stored_metadata
from rowloom.codegen.files.plan import Step, name_pattern, why_not_interleaved, why_untouched
from rowloom.codegen.files.relayout import kernels_for, repacked
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.system.atomic import check_output
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, TYPES_BY_NAME

# Mixtures such as Q4_K_S share their interleaved file type with Q4_K_M, so a key remembers them for --undo.
MIXTURES = {11: "Q3_K", 13: "Q3_K", 14: "Q4_K", 16: "Q5_K", 21: "Q2_K"}
MIXTURE_KEY = "repack.base_file_type"


def repack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    patterns: Sequence[str] = (),
    undo: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> list[Step]:
    """Write `out` and return what became of each tensor. With `patterns`, only matching names change."""
    matchers = [name_pattern(pattern) for pattern in patterns]

    def choose(tensor: TensorStream) -> Step:
        if matchers and not any(matcher.search(tensor.name) for matcher in matchers):
            return Step(tensor, tensor.type, "matches no pattern")
        return _undone(tensor) if undo else _interleaved(tensor)

    with GgufFile.open(source) as file:
        steps = [choose(TensorStream.of_stored(tensor)) for tensor in file.tensors.values()]
        if dry_run:
            return steps
        check_output(Path(out), force, file.paths)
        changes = [step for step in steps if step.changes]
        if not changes:
            reasons = ", ".join(
                f"{n} {remark}" for remark, n in Counter(s.remark for s in steps).most_common()
            )
            raise RowloomError(
                f"no tensor of {source} would change ({reasons or 'it has none'}); use it as it is"
            )
        kernels = kernels_for(step.type for step in changes)
        tensors = [
            repacked(step.tensor, step.type, kernels) if step.changes else step.tensor for step in steps
        ]
        write_gguf(Path(out), _relabelled(file, steps), tensors, force, threads)
    return steps


def _interleaved(tensor: TensorStream) -> Step:
    kind = INTERLEAVED_FORM.get(tensor.type.name)
    if tensor.type.interleave > 1:
        return Step(tensor, tensor.type, "already interleaved")
    if kind is None:
        return Step(
            tensor,
            tensor.type,
            why_untouched(tensor) or f"{tensor.type.name} has no lossless interleaved form",
        )
    reason = why_untouched(tensor) or why_not_interleaved(tensor, kind)
    return Step(tensor, tensor.type if reason else kind, reason)


def _undone(tensor: TensorStream) -> Step:
    if tensor.type.base:
        kind = TYPES_BY_NAME[tensor.type.base]
        return Step(tensor, kind, "" if kind.mainline else "unknown to mainline llama.cpp")
    interleaved = tensor.type.interleave > 1
    return Step(
        tensor, tensor.type, f"{tensor.type.name} has no base type" if interleaved else "not interleaved"
    )


def _relabelled(file: GgufFile, steps: Sequence[Step]) -> Metadata:
    """The file's metadata, with a file type that is interleaved just when tensors of that type are."""
    metadata, label = stored_metadata(file), file.integer(FILE_TYPE, -1)
    present = {step.type for step in steps}
    for base, form in INTERLEAVED_FORM.items():
        plain = TYPES_BY_NAME[base].file_type
        assert plain is not None and form.file_type is not None
        if form in present and (label == plain or MIXTURES.get(label) == base):
            if label != plain:
                metadata[MIXTURE_KEY] = metadata[FILE_TYPE]
            metadata[FILE_TYPE] = np.uint32(form.file_type)
        elif form not in present and label == form.file_type:
            metadata[FILE_TYPE] = metadata.pop(MIXTURE_KEY, np.uint32(plain))
    return metadata
