from contextlib import nullcontext

import gguf
import numpy as np
import pytest
from rowloom.codegen.files.recipe import TENSOR_TYPES

from rowloom.codegen.files.quantizers import Quantizers
from rowloom.codegen.files.stream import FLOATS, TensorStream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type

GUIDED = ["Q4_0", "IQ4_NL", "Q6_K"]
QUANTIZED = [name for name in TENSOR_TYPES if name not in (*FLOATS, "BF16_R16")]
WEIGHTS = np.random.default_rng(0).standard_t(5, (48, 512)).astype(np.float32)


@pytest.fixture(scope="module")
def quantizers():
    pairs = [*(("F32", name) for name in TENSOR_TYPES), ("F16", "Q4_0"), ("BF16", "Q4_0"), ("F16", "BF16")]
    return Quantizers([*((*pair, False) for pair in pairs), *(("F32", name, True) for name in GUIDED)])


def encode(quantizers, values, name, source="F32", importance=None):
    data = gguf.quantize(values, gguf.GGMLQuantizationType[source]).view(np.uint8)
    tensor = TensorStream(
        "w", tensor_type(source), values.shape[::-1], lambda rows: nullcontext(data.ravel())
    )
    with quantizers.quantized(tensor, tensor_type(name), importance).read(range(len(values))) as result:
        return Tensor(result, name, *values.shape)


def error(decoded, values=WEIGHTS):
    return np.sqrt(np.mean(np.square(decoded - values, dtype=float)))


def by_gguf(tensor):
    return gguf.dequantize(tensor.data.reshape(tensor.rows, -1), gguf.GGMLQuantizationType[tensor.format])


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q4_0", "MXFP4"])
def test_is_more_accurate_than_the_gguf_package(quantizers, name):
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind)
    assert error(by_gguf(encode(quantizers, WEIGHTS, name))) < error(theirs)


@pytest.mark.parametrize("name", [name for name in QUANTIZED if tensor_type(name).interleave > 1])
def test_is_as_accurate_as_ik(quantizers, kernels, vectors, name):
    source, theirs = np.load(vectors / "source.npy"), np.load(vectors / f"{name}.npz")["dequantized"]
    assert error(kernels.dequantize(encode(quantizers, source, name)), source) <= error(theirs, source)


@pytest.mark.parametrize("name", [name for name in TENSOR_TYPES if tensor_type(name).base])
def test_an_interleaved_type_is_its_base_type_repacked(quantizers, kernels, name):
    base = encode(quantizers, WEIGHTS, tensor_type(name).base)
    np.testing.assert_array_equal(encode(quantizers, WEIGHTS, name).data, kernels.repack(base, name).data)


@pytest.mark.parametrize("name", QUANTIZED)
def test_degenerate_blocks_survive(quantizers, kernels, name):
    values = WEIGHTS[:16].copy()
    values[:6] = np.array([0, 1e-42, 1e-20, 3, -3, 3000], np.float32)[:, None]
    values[6] = np.abs(values[6])
    decoded = kernels.dequantize(encode(quantizers, values, name))
    assert np.all(decoded[0] == 0)
    assert np.all(np.abs(decoded - values).max(1) <= 0.2 * np.abs(values).max(1) + 1e-19)


@pytest.mark.parametrize("name", TENSOR_TYPES)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_refuses_what_is_not_finite(quantizers, name, value):
    values = WEIGHTS.copy()
    values[37, 300] = value
    with pytest.raises(RowloomError, match="NaN or infinite weight in row 37"):
        encode(quantizers, values, name)


@pytest.mark.parametrize("name", ["F16", "Q4_0", "Q6_K", "Q8_K_R8"])
def test_refuses_a_weight_that_would_overflow(quantizers, name):
    with pytest.raises(RowloomError, match=f"too large for {name}"):
        encode(quantizers, WEIGHTS * 1e12, name)


@pytest.mark.parametrize("source", ["F16", "BF16"])
@pytest.mark.parametrize("rows, cols", [(1, 32), (13, 96), (17, 512)])
def test_any_source_and_any_shape_give_the_same_blocks(quantizers, source, rows, cols):
    values = np.round(WEIGHTS.clip(-7, 7) * 16) / 16
    whole = encode(quantizers, values, "Q4_0").data.reshape(48, -1)
    part = encode(quantizers, values[:rows, :cols].copy(), "Q4_0", source).data.reshape(rows, -1)
    np.testing.assert_array_equal(part, whole[:rows, : part.shape[1]])


@pytest.mark.parametrize("source, name", [("F32", "BF16"), ("F16", "BF16"), ("F32", "F16")])
def test_floats_round_to_nearest_even(quantizers, source, name):
    values = WEIGHTS[:5, :37].astype(np.float16 if source == "F16" else np.float32).astype(np.float32)
    values[0, :3] = 1 + 2**-8, 1 + 3 * 2**-8, 2**-24
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[name])
    assert encode(quantizers, values, name, source).data.tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", GUIDED)
def test_important_columns_get_less_error(quantizers, name):
    importance = np.where(np.arange(512) % 16 == 3, 1, 1e-3).astype(np.float32)[None]
    plain, guided = (by_gguf(encode(quantizers, WEIGHTS, name, importance=i)) for i in (None, importance))
    assert error(guided[:, 3::16], WEIGHTS[:, 3::16]) < 0.8 * error(plain[:, 3::16], WEIGHTS[:, 3::16])


def test_an_unimportant_outlier_is_clipped_to_fit_the_other_weights(quantizers):
    values = np.random.default_rng(0).integers(-8, 8, (16, 32)).astype(np.float32)
    values[:, 0] = -10.4
    importance = np.where(np.arange(32) == 0, 1e-9, 1).astype(np.float32)[None]
    decoded = by_gguf(encode(quantizers, values, "Q4_0", importance=importance))
    np.testing.assert_allclose(decoded, values.clip(-8), atol=0.01)


def test_the_generic_target_agrees(quantizers):
    generic = Quantizers([("F32", "Q5_0", False)], "generic")
    ours, theirs = (by_gguf(encode(each, WEIGHTS, "Q5_0")) for each in (quantizers, generic))
    assert error(theirs) == pytest.approx(error(ours), rel=1e-3)
