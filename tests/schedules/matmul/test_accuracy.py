"""What products with many tokens may round, and that outliers on either side spoil nothing else."""

import json

import gguf
import numpy as np
import pytest

from remote_library import RemoteLibrary, launcher
from remote_weights import RemoteWeights, allowed_run, rounding_variance
from rowloom.codegen import build
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.targets import TARGETS
from tuning_records import record

ROWS, COLS, TOKENS = 16, 512, 20
FEWEST_LEVELS = 96  # that Winograd's product leaves an activation
QUANTISED = [name for name, description in FORMATS.items() if description.scheme.code]
OUTLIER_CHANNELS = ([5, 130, 511], range(3, COLS, 13), range(160, 224))


def rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def panel_values(w):
    """The weights as many tokens meet them, found by tokens that each pick one column."""
    return w.matmul(np.eye(w.cols)).T.astype(np.float64)


def assert_fine_scales(w, values, run):
    """Large runs, which round exactly, alternate with small ones, which a shared scale would blur."""
    small = np.arange(COLS) // run % 2 == 0
    x = np.random.default_rng(0).uniform(-1, 1, (TOKENS, COLS))
    x = np.where(small, x, 4 * np.sign(x)).astype(np.float32)
    deviation = np.sqrt((values**2)[:, small].sum(axis=1) / 12) / FEWEST_LEVELS
    assert rms((w.matmul(x) - x @ values.T) / deviation) < 1.15


def assert_outliers_spoil_nothing(w, values, run):
    generator = np.random.default_rng(0)
    for channels in OUTLIER_CHANNELS:
        x = generator.standard_normal((TOKENS, COLS), np.float32)
        x[:, channels] = 0
        deviation = np.sqrt(rounding_variance(x, run, FEWEST_LEVELS) @ (values**2).T)
        x[:, channels] = 1024 * (np.sign(x[:, :1]) + generator.uniform(-0.5, 0.5, (TOKENS, len(channels))))
        assert rms((w.matmul(x) - x @ values.T) / deviation) < 1.15


def assert_accurate(library, format):
    w = RemoteWeights.random(library, format, ROWS, COLS)
    values, stored = panel_values(w), w.dequantize()
    # Random scales differ widely, yet no run is lost beside a wider one.
    errors, sizes = (rms(matrix.reshape(-1, 32), axis=1) for matrix in (values - stored, stored))
    assert (errors <= 0.15 * sizes).all()
    assert_fine_scales(w, values, allowed_run(format))
    assert_outliers_spoil_nothing(w, values, allowed_run(format))


def require(formats, format):
    if formats and format not in formats.upper().split(","):
        pytest.skip("left out by --formats")


@pytest.mark.parametrize("format", QUANTISED)
def test_scales_are_as_fine_as_the_rule_asks_and_outliers_spoil_nothing(remote, target, formats, format):
    require(formats, format)
    assert_accurate(remote(target), format)


def test_the_same_holds_for_the_variants_that_a_tuner_may_pick(tmp_path):
    target, variants = "avxvnni", {"Q6_0": (False, 3), "Q5_1": (False, 4), "Q4_0": (False, 0)}
    command, tile = launcher(target), {"tile_tokens": 2, "tile_vectors": 1}
    records = [
        record(name, target=TARGETS[target], settings={"requantized": first, "winograd_steps": steps} | tile)
        for name, (first, steps) in variants.items()
    ]
    (tmp_path / "records.json").write_text(json.dumps(records))
    library = RemoteLibrary(build(target, variants, tuning=tmp_path / "records.json"), target, command)
    try:
        for name in variants:
            assert_accurate(library, name)
    finally:
        library.close()


def with_outlier_columns(library, format, rows, cols, factor):
    """Normal weights, but for two large columns in every third row."""
    values = np.random.default_rng(0).standard_normal((rows, cols), np.float32) / 64
    values[::3, [40, cols - 1]] = factor / 64
    stored = gguf.quants.quantize(values, gguf.GGMLQuantizationType[format])
    return RemoteWeights(library, format, stored, rows, cols)


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_0", "MXFP4"])
def test_outlier_columns_leave_their_neighbours_their_levels(remote, target, formats, format):
    require(formats, format)
    for factor in (64, 1024, -65536):
        w = with_outlier_columns(remote(target), format, 40, 256, factor)
        stored, values = w.dequantize().reshape(-1, 32), panel_values(w)
        assert (
            np.abs(values.reshape(-1, 32) - stored).max(axis=1) <= 0.03 * np.abs(stored).max(axis=1)
        ).all()
        x = np.random.default_rng(0).integers(-1, 2, (TOKENS, 256)).astype(np.float32)  # they round exactly
        assert (np.abs(w.matmul(x) - x @ values.T) <= 1e-4 * np.abs(x) @ np.abs(values).T).all()


def test_a_token_has_the_same_bits_among_any_others_whatever_the_outliers(remote, target, formats):
    require(formats, "Q4_0")
    cols, generator = 4352, np.random.default_rng(0)  # more than one panel
    w = with_outlier_columns(remote(target), "Q4_0", 80, cols, 1024)
    x = generator.standard_normal((40, cols), np.float32)
    x[::2, [40, 2500, cols - 1]] *= 1024
    x[7, : cols // 3] *= 1e6  # more than a list holds
    together = w.matmul(x)
    exact = x.astype(np.float64) @ w.dequantize().T
    assert (rms(together - exact, axis=1) < 0.05 * rms(exact, axis=1)).all()
    assert np.array_equal(w.matmul(x[:2:-2], threads=3), together[:2:-2])


def test_infinite_outliers_spoil_their_own_token_only(remote, target, formats):
    require(formats, "Q4_0")
    x = np.ones((TOKENS, COLS), np.float32)
    x[1, 77], x[2], x[3] = np.inf, -np.inf, np.nan
    y = RemoteWeights.random(remote(target), "Q4_0", ROWS, COLS).matmul(x)
    assert not np.isfinite(y[1:4]).any()
    assert np.isfinite(np.delete(y, [1, 2, 3], axis=0)).all()
