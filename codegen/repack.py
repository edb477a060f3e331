"""Rewrite a GGUF file in the interleaved types, or back, without loss."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.metadata import ARCHITECTURE, FILE_TYPE, MIXTURE_KEY, Metadata, stored_metadata
from rowloom.codegen.files.patterns import name_pattern
from rowloom.codegen.files.relayout import kernels_for, repacked
from rowloom.codegen.files.roles import why_not_interleaved, why_untouched
from rowloom.codegen.files.stream import TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.system.atomic import check_output
from rowloom.codegen.system.paths import user_path
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, TYPES_BY_NAME

# The main types of the mixes that have a file type of their own.
MIXTURES = {11: "Q3_K", 13: "Q3_K", 14: "Q4_K", 16: "Q5_K", 21: "Q2_K", 146: "IQ3_K"}


def repack(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    patterns: Sequence[str] = (),
    undo: bool = False,
    dry_run: bool = False,
    force: bool = False,
    threads: int | None = None,
) -> list[TypeChoice]:
    """Write `out` and return what became of each tensor. With `patterns`, only matching names change."""
    source, out = user_path(source), user_path(out)
    matchers = [name_pattern(pattern) for pattern in patterns]

    def choose(tensor: TensorStream, architecture: str) -> TypeChoice:
        if matchers and not any(matcher.search(tensor.name) for matcher in matchers):
            return TypeChoice(tensor, tensor.type, "matches no pattern")
        return _undone(tensor) if undo else _interleaved(tensor, architecture)

    with GgufFile.open(source) as file:
        architecture = file.text(ARCHITECTURE, "")
        choices = [choose(TensorStream.of_stored(tensor), architecture) for tensor in file.tensors.values()]
        if dry_run:
            return choices
        check_output(out, force, file.paths)
        changes = [choice for choice in choices if choice.changes]
        if not changes:
            reasons = ", ".join(
                f"{n} {remark}" for remark, n in Counter(choice.remark for choice in choices).most_common()
            )
            raise RowloomError(
                f"no tensor of {source} would change ({reasons or 'it has none'}); use it as it is"
            )
        kernels = kernels_for(kind for choice in changes for kind in (choice.tensor.type, choice.type))
        tensors = [
            repacked(choice.tensor, choice.type, kernels) if choice.changes else choice.tensor
            for choice in choices
        ]
        write_gguf(out, _relabelled(file, choices), tensors, force, threads)
    return choices


def _interleaved(tensor: TensorStream, architecture: str) -> TypeChoice:
    kind = INTERLEAVED_FORM.get(tensor.type.name)
    if tensor.type.interleave > 1:
        return TypeChoice(tensor, tensor.type, "already interleaved")
    if kind is None:
        return TypeChoice(
            tensor,
            tensor.type,
            why_untouched(tensor, architecture) or f"{tensor.type.name} has no lossless interleaved form",
        )
    reason = why_untouched(tensor, architecture) or why_not_interleaved(tensor, kind)
    return TypeChoice(tensor, tensor.type if reason else kind, reason)


def _undone(tensor: TensorStream) -> TypeChoice:
    if tensor.type.base:
        kind = TYPES_BY_NAME[tensor.type.base]
        return TypeChoice(tensor, kind, "" if kind.mainline else "unknown to mainline llama.cpp")
    interleaved = tensor.type.interleave > 1
    return TypeChoice(
        tensor, tensor.type, f"{tensor.type.name} has no base type" if interleaved else "not interleaved"
    )


def _relabelled(file: GgufFile, choices: Sequence[TypeChoice]) -> Metadata:
    """The file's metadata, with a file type that is interleaved just when tensors of that type are."""
    metadata, label = stored_metadata(file), file.integer(FILE_TYPE, -1)
    present = {choice.type for choice in choices}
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
