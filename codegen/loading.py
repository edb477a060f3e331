"""From a model's name to a model that runs."""

import os

from rowloom.codegen import build
from rowloom.codegen.model_source import resolve_model
from rowloom.runtime.gguf_file import GgufFile
from rowloom.runtime.kernels import Kernels
from rowloom.runtime.model import Model


def load_model(
    spec: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    target: str = "native",
    repack: bool = True,
    context: int | None = None,
) -> Model:
    """Get the model that `-m` would name, build the kernels for its formats unless cached, and load it."""
    path = resolve_model(spec)
    with GgufFile.open(path) as file:
        formats = sorted({tensor.type.name for tensor in file.tensors.values() if len(tensor.shape) > 1})
    kernels = Kernels.load(build(target, formats))
    return Model.load(path, kernels, threads=threads, context=context, repack=repack)
