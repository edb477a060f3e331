"""The C functions on weights, for arrays."""

import ctypes
from ctypes import c_int64, c_size_t, c_void_p

import numpy as np

from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.abi import Weights
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights


class Routing(ctypes.Structure):
    _fields_ = [
        *[("experts", c_int64), ("expert_stride", c_size_t), ("used", c_int64), ("ids", c_void_p)],
        *[("ids_stride", c_size_t), ("x_slot_stride", c_size_t), ("y_slot_stride", c_size_t)],
    ]


class RemoteWeights:
    """A matrix in a `RemoteLibrary`. Threads are played one after another."""

    def __init__(self, library, format, data, rows, cols):
        self.library, self.type, self.rows, self.cols = library, tensor_type(format), rows, cols
        self.data = library.put(np.ravel(data).view(np.uint8))
        self.pointer = library.structure(Weights(self.type.id, self.data.ctypes.data, rows, cols, 0))

    @classmethod
    def random(cls, library, format, rows, cols, seed=0):
        return cls(
            library,
            format,
            random_weights(FORMATS[format], rows, cols, np.random.default_rng(seed)),
            rows,
            cols,
        )

    def _run(self, name, *arguments, threads=1):
        for ith in range(threads):
            assert self.library.call(f"rowloom_{name}", self.pointer, *arguments, ith, threads) == 0

    def _result(self, *shape):
        return self.library.put(np.full(shape, np.nan, np.float32))

    def dequantize(self, threads=1):
        y = self._result(self.rows, self.cols)
        self._run("dequantize", y, 4 * self.cols, threads=threads)
        return y

    def get_rows(self, ids):
        y = self._result(len(ids), self.cols)
        self._run("get_rows", self.library.put(np.array(ids, np.int32)), len(ids), y, 4 * self.cols)
        return y

    def repack(self, format, threads=1):
        result = RemoteWeights(self.library, format, np.zeros_like(self.data), self.rows, self.cols)
        self._run("repack", result.type.id, result.data, 0, threads=threads)
        return result

    def matmul(self, x, threads=1):
        size = self.library.call(
            "rowloom_scratch_size", self.type.id, self.cols, len(x), result=ctypes.c_size_t
        )
        x, y = self.library.put(x.astype(np.float32)), self._result(len(x), self.rows)
        scratch = self.library.zeros(size)
        scratch[:] = 0xFF  # NaNs, should anything be read before it is written
        self._run("matmul", x, 4 * self.cols, len(x), y, 4 * self.rows, scratch, size, threads=threads)
        return y


def allowed_run(format):
    """The columns that may share a scale with many tokens, as docs/building.md states them."""
    bits = 8 * tensor_type(format).row_bytes(1 << 16) / (1 << 16)
    if bits < 4 or format.startswith("Q8_K"):
        return 256
    return 128 if bits < 5.1 else 64 if bits < 6.25 else 32


def rounding_variance(values, run, levels):
    """Of each value, if it shares a scale with any `run` columns that start on a multiple of 32."""
    cols = values.shape[1]
    peaks = [
        np.abs(values[:, max(0, start + 32 - run) : start + run]).max(axis=1, keepdims=True)
        for start in range(0, cols, 32)
    ]
    return (np.repeat(np.hstack(peaks), 32, axis=1)[:, :cols] / levels) ** 2 / 12


def assert_product(y, x, w, format):
    """`y` is x times w, within six deviations of the rounding that the format is allowed."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    if not FORMATS[format].scheme.code:
        variance = (x * x) @ (w * w).T * 2.0**-16 / 3 * format.startswith("BF16")
    elif len(x) <= 16:
        variance = rounding_variance(x, 32, 127) @ (w * w).T
    else:
        run = allowed_run(format)
        variance = rounding_variance(x, run, 96) @ (w * w).T + (x * x) @ rounding_variance(w, run, 100).T
    assert np.isfinite(y).all()
    assert (np.abs(y - x @ w.T) <= 6 * np.sqrt(variance) + 2e-6 * np.abs(x) @ np.abs(w).T + 1e-30).all()


def whole_activations(generator, tokens, cols):
    """Integers that quantise to bytes, or to bf16, without any rounding."""
    x = generator.integers(-127, 128, (tokens, cols))
    x[:, ::16] = generator.choice([-127, 127], x[:, ::16].shape)
    return x.astype(np.float32)
