"""Holding a library's kernels against the definitions of their formats, on seeded bytes.

The work is done in child processes, so that TVM stays out of the caller, and a crash is only a finding.
"""

import gc
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowloom.codegen.library.user_formats import UserFormat, user_formats
from rowloom.codegen.system.child import Child, serve
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import (
    INTERLEAVED_FORM,
    MEMORY_ID_OFFSETS,
    TensorType,
    memory_type,
    tensor_type,
)
from rowloom.runtime.native.kernels import Kernels
from rowloom.schedules.formats import FORMATS, Format
from rowloom.schedules.formats.random_weights import random_weights
from rowloom.schedules.tiles.division import FEW_TOKENS

ROWS, BLOCKS, LEAST_COLUMNS = 80, 3, 512
TOKEN_COUNTS = (1, 2, 3, 4, 7, FEW_TOKENS, FEW_TOKENS + 21)
FLOAT_ERROR = 2e-6  # of float32 arithmetic, relative to the magnitudes of the terms

Floats = NDArray[np.floating]


@dataclass(frozen=True)
class Finding:
    format: str
    layouts: tuple[str, ...]  # that it was repacked to, and checked in too
    fault: str | None


def check_library(folder: Path, formats: Iterable[str]) -> Iterator[Finding]:
    """The library in `folder` must run on this CPU, and hold these formats."""
    child = Child(__name__)
    try:
        for name in formats:
            try:
                yield Finding(name, *child.ask(folder, name, user_formats([name])))
            except ChildProcessError:
                yield Finding(name, (), "its kernels or its definition crashed")
                with closing(child):
                    child = Child(__name__)
    finally:
        child.close()


def first_fault(kernels: Kernels, format: Format) -> str | None:
    """How the kernels first differ from the format's definition, in any of its layouts."""
    from rowloom.schedules.formats.definition import defined_weights

    generator = np.random.default_rng(0)
    cols = format.columns * max(BLOCKS, LEAST_COLUMNS // format.columns)
    stored = Tensor(random_weights(format, ROWS, cols, generator), format.name, ROWS, cols)
    weights = defined_weights(format, stored.data, ROWS, cols)
    if not np.isfinite(weights).all():
        return "its definition gives infinite or NaN weights for finite scales"
    for layout in [stored.type, *_other_layouts(kernels, stored.type)]:
        w = kernels.repack(stored, layout)
        subject = "" if layout == stored.type else f"repacked to {layout.name}, "
        if fault := _decoding_fault(kernels, w, weights) or _product_fault(kernels, w, weights, generator):
            return subject + fault
        if fault := _decoding_fault(kernels, kernels.repack(w, stored.type), weights):
            return f"{subject}and back, {fault}"
    return None


def _other_layouts(kernels: Kernels, kind: TensorType) -> list[TensorType]:
    """Those that the library repacks a format to."""
    layouts = [memory_type(kind, rows) for rows in MEMORY_ID_OFFSETS]
    twins = [INTERLEAVED_FORM[kind.name]] if kind.name in INTERLEAVED_FORM else []
    return [layout for layout in (*twins, *layouts) if kernels.supports(layout)]


def _decoding_fault(kernels: Kernels, w: Tensor, weights: Floats) -> str | None:
    # Only a fused multiply-add may round otherwise than the definition does.
    largest = np.abs(weights).max(axis=1, keepdims=True)
    return _difference("the decoder gives", kernels.dequantize(w), weights, FLOAT_ERROR * largest)


def _product_fault(
    kernels: Kernels, w: Tensor, weights: Floats, generator: np.random.Generator
) -> str | None:
    weights = weights.astype(np.float64)
    largest = np.abs(weights).max(axis=1)
    for tokens in TOKEN_COUNTS:
        # Activations that become bytes, or bf16, without any rounding.
        x = generator.integers(-127, 128, (tokens, w.cols)).astype(np.float64)
        x[:, ::16] = generator.choice([-127, 127], x[:, ::16].shape)
        allowed = FLOAT_ERROR * np.outer(np.abs(x).sum(axis=1), largest)
        if tokens > FEW_TOKENS and FORMATS[w.format].scheme.coarsest_run:
            # Six deviations of rounding both sides to a hundred levels either way.
            variance = np.outer((x * x).sum(axis=1), largest**2) + 127**2 * (weights * weights).sum(axis=1)
            allowed += 6 * np.sqrt(variance / 12) / 100
        subject = f"the product with {tokens} tokens gives"
        if fault := _difference(subject, kernels.matmul(w, x), x @ weights.T, allowed):
            return fault
    return None


def _difference(subject: str, found: Floats, expected: Floats, allowed: Floats) -> str | None:
    wrong = np.argwhere(~(np.abs(found - expected) <= allowed))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return f"{subject} {found[at]:.7g} at {list(at)}, where the definition gives {expected[at]:.7g}"


_loaded = cache(Kernels.load)


def _check(folder: Path, name: str, own: Iterable[UserFormat]) -> tuple[tuple[str, ...], str | None]:
    for format in own:
        format.install()
    kernels = _loaded(folder)
    layouts = tuple(layout.name for layout in _other_layouts(kernels, tensor_type(name)))
    return layouts, first_fault(kernels, FORMATS[name])


if __name__ == "__main__":
    import tvm  # noqa: F401

    gc.freeze()  # or every collection walks all of TVM's modules
    serve(_check)
