"""Convert a Transformers checkpoint to a GGUF file."""

import os
from pathlib import Path

import gguf
import numpy as np

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.metadata import Metadata, type_metadata
from rowloom.codegen.files.retyping import quantized_tensors
from rowloom.codegen.files.roles import why_untouched
from rowloom.codegen.files.stream import Bytes, TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.huggingface.checkpoint import Checkpoint
from rowloom.codegen.huggingface.network import Network
from rowloom.codegen.huggingface.settings import Settings
from rowloom.codegen.huggingface.vocabulary import convert_vocabulary
from rowloom.codegen.huggingface.weights import read_weights
from rowloom.codegen.quantize import Recipe
from rowloom.codegen.system.atomic import check_output
from rowloom.runtime.gguf.tensor_types import TYPES_BY_NAME


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str | None = None,
    *,
    force: bool = False,
    threads: int | None = None,
) -> list[TypeChoice]:
    """Write `out` from a folder or a Hugging Face repository, and return what became of each tensor.

    `type` is any that `quantize` takes. By default the weights keep their precision.
    """
    recipe = Recipe(type) if type else None
    check_output(Path(out), force)
    checkpoint = Checkpoint(source)
    folder = checkpoint.settings()  # all that can be refused is, before the weights are downloaded
    config = Settings.read(folder / "config.json")
    network = Network(config)
    described = network.metadata() | convert_vocabulary(folder, config, network.vocabulary_size)
    tensors = [
        _widened(t) if why_untouched(t, network.family.architecture) else t
        for t in network.tensors(read_weights(checkpoint.weights()))
    ]
    check_output(Path(out), force, folder.iterdir())

    choices = (
        recipe.choose(tensors, network.family.architecture)
        if recipe
        else [TypeChoice(tensor, tensor.type) for tensor in tensors]
    )
    kind = recipe.kind if recipe else max(tensors, key=lambda tensor: tensor.size).type
    metadata: Metadata = {
        "general.architecture": network.family.architecture,
        "general.type": "model",
        "general.name": checkpoint.name,
    }
    write_gguf(
        Path(out), metadata | type_metadata(kind) | described, quantized_tensors(choices, {}), force, threads
    )
    return choices


def _widened(tensor: TensorStream) -> TensorStream:
    """Runtimes want norms, biases and routers in F32. They are too small to be worth building a kernel."""

    def widen(data: Bytes, rows: range) -> Bytes:
        return gguf.dequantize(data.ravel(), gguf.GGMLQuantizationType(tensor.type.id)).view(np.uint8)

    return tensor if tensor.type.name == "F32" else tensor.transformed(TYPES_BY_NAME["F32"], widen)
