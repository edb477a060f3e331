"""Convert a Transformers checkpoint to a GGUF file."""

import os
from pathlib import Path

import gguf
import numpy as np

from rowloom.codegen.files.choices import TypeChoice
from rowloom.codegen.files.metadata import ARCHITECTURE, Metadata, type_metadata
from rowloom.codegen.files.model_outline import ModelOutline
from rowloom.codegen.files.retyping import quantized_tensors
from rowloom.codegen.files.roles import why_untouched
from rowloom.codegen.files.stream import Bytes, TensorStream
from rowloom.codegen.files.writer import write_gguf
from rowloom.codegen.huggingface.checkpoint import Checkpoint
from rowloom.codegen.huggingface.config import ModelConfig
from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.codegen.huggingface.sampling import convert_sampling
from rowloom.codegen.huggingface.tensors import convert_tensors
from rowloom.codegen.huggingface.vocabulary import convert_vocabulary
from rowloom.codegen.huggingface.weights import read_weights, shard_names
from rowloom.codegen.quantize import Recipe
from rowloom.codegen.system.atomic import check_output
from rowloom.codegen.system.paths import user_path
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
    recipe, out = Recipe(type) if type else None, user_path(out)
    check_output(out, force)
    checkpoint = Checkpoint(source)
    folder = checkpoint.descriptions()  # all that can be refused is, before the weights are downloaded
    config = ModelConfig(JsonObject.read(folder / "config.json"))
    generation = JsonObject.read(folder / "generation_config.json", optional=True)
    described = convert_sampling(generation) | config.metadata()
    described |= convert_vocabulary(folder, config.json, generation, config.vocabulary_size)

    architecture = config.family.architecture
    weights = read_weights(checkpoint.weights(config.json), config.json)
    tensors = [
        _widened(tensor) if why_untouched(tensor, architecture) else tensor
        for tensor in convert_tensors(config, weights)
    ]
    inputs = [*folder.iterdir(), *(folder / shard for shard in shard_names(folder, config.json))]
    check_output(out, force, filter(Path.exists, inputs))

    metadata: Metadata = {
        ARCHITECTURE: architecture,
        "general.type": "model",
        "general.name": checkpoint.name,
    }
    if recipe:
        choices, file_type = recipe.choose(ModelOutline(tensors, metadata | described)), recipe.mix.file_type
    else:
        choices = [TypeChoice(tensor, tensor.type) for tensor in tensors]
        file_type = max(tensors, key=lambda tensor: tensor.size).type.file_type
    metadata |= type_metadata(file_type) | described
    write_gguf(out, metadata, quantized_tensors(choices, {}), force, threads)
    return choices


def _widened(tensor: TensorStream) -> TensorStream:
    """Runtimes want norms, biases and routers in F32. They are too small to be worth building a kernel."""

    def widen(data: Bytes, rows: range) -> Bytes:
        return gguf.dequantize(data.ravel(), gguf.GGMLQuantizationType(tensor.type.id)).view(np.uint8)

    return tensor if tensor.type.name == "F32" else tensor.transformed(TYPES_BY_NAME["F32"], widen)
