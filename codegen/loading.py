"""From a model's name to a model that runs."""

import contextlib
import os

from rowloom.codegen import build, progress
from rowloom.codegen.model_source import resolve_model
from rowloom.runtime.architectures import architecture_of
from rowloom.runtime.gguf_file import GgufFile
from rowloom.runtime.hyperparameters import Hyperparameters
from rowloom.runtime.kernels import Kernels
from rowloom.runtime.model import Model

SLOW_LOAD_BYTES = 1 << 30


def load_model(
    spec: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    target: str = "native",
    repack: bool = True,
    context: int | None = None,
) -> Model:
    """Get the model that `-m` would name, build the kernels for its formats unless cached, and load it."""
    file = GgufFile.open(resolve_model(spec))
    # A model that cannot run is refused before the wait for its kernels.
    architecture_of(file)
    Hyperparameters(file, context)
    kernels = Kernels.load(build(target, formats_in(file)))

    slow = repack and sum(tensor.data.size for tensor in file.tensors.values()) > SLOW_LOAD_BYTES
    with (
        progress.bar("Loading the weights", 1) if slow else contextlib.nullcontext(lambda _: None) as advance
    ):
        return Model.load(file, kernels, threads, context, repack, progress=advance)


def formats_in(file: GgufFile) -> list[str]:
    return sorted({tensor.type.name for tensor in file.tensors.values()})
