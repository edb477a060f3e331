"""Arrays through the quantisers, and back through their formats' definitions."""

from contextlib import nullcontext

import gguf
import numpy as np

from rowloom.codegen.files.stream import TensorStream
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.definition import defined_weights

WEIGHTS = np.random.default_rng(0).standard_t(5, (48, 512)).astype(np.float32)


def encode(quantizers, values, name, source="F32", importance=None):
    data = gguf.quantize(values, gguf.GGMLQuantizationType[source]).view(np.uint8)
    tensor = TensorStream(
        "w", tensor_type(source), values.shape[::-1], lambda rows: nullcontext(data.ravel())
    )
    with quantizers.quantized(tensor, tensor_type(name), importance).read(range(len(values))) as result:
        return Tensor(result, name, *values.shape)


def decode(tensor):
    return defined_weights(FORMATS[tensor.format], tensor.data, tensor.rows, tensor.cols)


def error(decoded, values=WEIGHTS):
    return np.sqrt(np.mean(np.square(decoded - values, dtype=float)))
