import gguf
import numpy as np
import pytest

from quantizing import WEIGHTS, decode, encode, error
from rowloom.codegen.files.quantizers import Quantizers
from rowloom.codegen.files.stream import FLOATS
from rowloom.codegen.library.cpu import this_cpu
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import INTERLEAVED_FORM, tensor_type
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS

BASE_TYPES = [
    *("Q8_0", "Q6_0", "Q5_0", "Q4_0", "Q5_1", "Q4_1", "IQ4_NL", "MXFP4", "IQ2_BN", "Q2_0", "Q1_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ2_K", "IQ3_K", "IQ4_K", "IQ5_K", "IQ6_K"),
    *("IQ2_KS", "IQ4_KS"),
]
INTERLEAVED = ["Q4_0_R8", "Q6_0_R4", "Q4_K_R4", "IQ4_KS_R4"]
WITHOUT_BASE = ["Q8_K_R8", "Q8_K_R16", "Q8_KV_R8"]
GUIDED = ["Q4_0", "IQ4_NL", "Q4_K", "Q6_K"]


@pytest.fixture(scope="module")
def quantizers():
    names = [*FLOATS, "BF16_R16", *BASE_TYPES, *INTERLEAVED, *WITHOUT_BASE]
    pairs = [*(("F32", name) for name in names), ("F16", "Q4_0"), ("BF16", "Q4_0"), ("F16", "BF16")]
    return Quantizers([*((*pair, False) for pair in pairs), *(("F32", name, True) for name in GUIDED)])


def by_gguf(tensor):
    return gguf.dequantize(tensor.data.reshape(tensor.rows, -1), gguf.GGMLQuantizationType[tensor.format])


@pytest.mark.parametrize("name", ["Q8_0", "Q5_0", "Q4_0", "Q5_1", "Q4_1", "MXFP4"])
def test_is_more_accurate_than_the_gguf_package(quantizers, name):
    kind = gguf.GGMLQuantizationType[name]
    theirs = gguf.dequantize(gguf.quantize(WEIGHTS, kind), kind)
    assert error(by_gguf(encode(quantizers, WEIGHTS, name))) < error(theirs)


@pytest.mark.parametrize("name", [*(name for name in BASE_TYPES if name in INTERLEAVED_FORM), *WITHOUT_BASE])
def test_is_as_accurate_as_ik(quantizers, vectors, name):
    recorded = INTERLEAVED_FORM.get(name, tensor_type(name)).name
    source, theirs = np.load(vectors / "source.npy"), np.load(vectors / f"{recorded}.npz")["dequantized"]
    assert error(decode(encode(quantizers, source, name)), source) <= error(theirs, source)


@pytest.mark.parametrize("name", [*INTERLEAVED, "BF16_R16"])
def test_an_interleaved_type_has_the_weights_of_its_base_type(quantizers, name):
    base = encode(quantizers, WEIGHTS, tensor_type(name).base)
    np.testing.assert_array_equal(decode(encode(quantizers, WEIGHTS, name)), decode(base))


@pytest.mark.parametrize("name", BASE_TYPES)
def test_the_error_is_what_its_bits_allow(quantizers, name):
    """Each bit of a code halves the error, which starts at about the weights' own size."""
    format = FORMATS[name]
    code_bits = len(format.locate("q", 0).bits)
    assert error(decode(encode(quantizers, WEIGHTS, name))) < 2.6 * WEIGHTS.std() / 2**code_bits


@pytest.mark.parametrize("name", [*BASE_TYPES, *WITHOUT_BASE])
def test_degenerate_blocks_survive(quantizers, name):
    values = WEIGHTS[:16].copy()
    values[:6] = np.array([0, 1e-42, 1e-20, 3, -3, 3000], np.float32)[:, None]
    values[6] = np.abs(values[6])
    values[7] = -values[6]
    values[8, :256] = 0
    decoded = decode(encode(quantizers, values, name))
    assert np.all(decoded[0] == 0)
    assert np.all(np.abs(decoded - values)[:6].max(1) <= 0.12 * np.abs(values)[:6].max(1) + 1e-19)
    assert error(decoded[6:9], values[6:9]) < 2.5 * error(decoded[9:], values[9:])


@pytest.mark.parametrize(
    "name", ["F32", "BF16", "Q8_0", "Q4_1", "MXFP4", "Q4_K", "IQ3_K", "IQ4_KS", "IQ2_BN"]
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_refuses_what_is_not_finite(quantizers, name, value):
    values = WEIGHTS.copy()
    values[37, 300] = value
    with pytest.raises(RowloomError, match="NaN or infinite weight in row 37"):
        encode(quantizers, values, name)


@pytest.mark.parametrize("name", ["F16", "Q4_0", "Q4_1", "Q4_K", "Q6_K", "IQ2_KS", "Q8_K_R8"])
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


@pytest.mark.parametrize("name", ["Q2_0", "IQ2_BN"])
def test_ternary_weights_lose_nothing(quantizers, name):
    values = np.sign(np.round(WEIGHTS)) / 4
    np.testing.assert_allclose(decode(encode(quantizers, values, name)), values, atol=1e-6)


@pytest.mark.parametrize("target", ["avx2", "generic"])
def test_other_targets_agree(quantizers, target):
    if not this_cpu().runs(TARGETS[target]):
        pytest.skip(f"this CPU cannot run {target}")
    names = ["Q5_0", "Q4_K", "IQ6_K"]
    others = Quantizers([("F32", name, False) for name in names], target)
    for name in names:
        ours, theirs = (decode(encode(each, WEIGHTS, name)) for each in (quantizers, others))
        assert error(theirs) == pytest.approx(error(ours), rel=5e-3)
