"""The Python interface to a library, and the fused products that plans run on a pool."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from remote_weights import assert_product
from rowloom.runtime import Model, RowloomError, Tensor
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights
from tiny_models import TOKENS, write_model


def weights(format="Q6_0", rows=40, cols=512):
    return Tensor(random_weights(FORMATS[format], rows, cols, np.random.default_rng(0)), format, rows, cols)


@pytest.mark.parametrize("shape", [(512,), (0, 512), (1, 512), (3, 7, 512), (1100, 512)])
def test_any_leading_axes_and_any_pool(kernels, shape):
    w, x = kernels.repack(weights(), "q6_0_r4"), np.random.default_rng(0).standard_normal(shape)
    y = kernels.matmul(w, x)
    assert y.shape == (*shape[:-1], 40) and y.dtype == np.float32
    if x.size:
        assert_product(y.reshape(-1, 40), x.reshape(-1, 512), kernels.dequantize(weights()), "Q6_0")
    for threads in (2, 7):
        assert np.array_equal(kernels.matmul(w, x, threads), y)


@pytest.mark.parametrize("format", ["Q4_K_R4", "Q8_0_R8", "BF16_R16"])
def test_rows_streamed_from_parts_of_the_matrix_land_in_their_places(kernels, format):
    for rows in range(FORMATS[format].rows, 300, 3 * FORMATS[format].rows):
        w, x = weights(format, rows, 1024), np.random.default_rng(rows).standard_normal((4, 1024))
        for tokens in (1, 3, 4):
            assert_product(kernels.matmul(w, x[:tokens], 2), x[:tokens], kernels.dequantize(w), format)


def test_callers_on_several_threads_do_not_mix(kernels):
    w, inputs = weights(), np.random.default_rng(0).standard_normal((60, 20, 512))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: kernels.matmul(w, x, 2), inputs))
    assert np.array_equal(results, [kernels.matmul(w, x) for x in inputs])


@pytest.mark.parametrize("pair", [("Q8_0", "Q8_0"), ("Q8_0", "BF16"), ("Q4_0", "Q8_0"), ("F16", "Q6_0")])
def test_a_gate_of_any_two_formats_matches_its_float_twin(kernels, pair, tmp_path):
    changes = {"embedding_length": 512, "feed_forward_length": 200, "block_count": 1}
    stored, floats = {}, {}
    for name, format in zip(("gate", "up"), pair, strict=True):
        w = weights(format, 200, 512)
        stored[f"blk.0.ffn_{name}.weight"] = (w.type.id, (512, 200), w.data.tobytes())
        floats[f"blk.0.ffn_{name}.weight"] = (0, (512, 200), kernels.dequantize(w).tobytes())
    paths = [
        write_model(tmp_path / f"{i}.gguf", "llama", changes, tensors=t)
        for i, t in enumerate((stored, floats))
    ]
    with Model.load(paths[0], kernels, 2) as model, Model.load(paths[1], kernels, 2) as twin:
        for count in (1, 2, 9, len(TOKENS)):
            ours, wanted = (each.logits(TOKENS[:count]) for each in (model, twin))
            assert (np.linalg.norm(ours - wanted, axis=1) < 0.05 * np.linalg.norm(wanted, axis=1)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k.matmul(weights(), np.ones((2, 511))), r"\[tokens, 512\]"),
        (lambda k: k.matmul(weights(), np.ones((2, 512), complex)), "real numbers"),
        (lambda k: k.matmul(weights(), np.ones(512), threads=0), "0 threads"),
        (lambda k: k.repack(weights(), "Q8_0_R8"), "without loss"),
        (lambda k: k.repack(weights(rows=6), "Q6_0_R4"), "multiple of 4 rows"),
        (lambda k: k.dequantize(Tensor(bytes(4), "I32", 1, 1)), "no I32 kernels"),
        (lambda k: Tensor(bytes(25), "Q6_0", 1, 32), "26 bytes, not 25"),
        (lambda k: Tensor(bytes(26), "Q6", 1, 32), "unknown format"),
    ],
)
def test_bad_calls(kernels, call, message):
    with pytest.raises(RowloomError, match=message):
        call(kernels)
