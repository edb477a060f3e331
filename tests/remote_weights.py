"""The C functions on weights, for arrays."""

import ctypes

import numpy as np

from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.abi import Weights
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights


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


def assert_product(y, x, w):
    """`y` is x times w, within six deviations of rounding both to bytes with a scale per 256 columns."""
    x, w = x.astype(np.float64), w.astype(np.float64)

    def variance(values, levels):
        starts = range(0, values.shape[1])
        peaks = [
            np.abs(values[:, max(0, s - 255) : s + 288]).max(axis=1, keepdims=True) for s in starts[::32]
        ]
        return (np.repeat(np.hstack(peaks), 32, axis=1)[:, : values.shape[1]] / levels) ** 2 / 12

    deviation = np.sqrt(variance(x, 96) @ (w * w).T + (x * x) @ variance(w, 100).T)
    assert np.isfinite(y).all()
    assert (np.abs(y - x @ w.T) <= 6 * deviation + 1e-30).all()


def whole_activations(generator, tokens, cols):
    """Integers that quantise to bytes, or to bf16, without any rounding."""
    x = generator.integers(-127, 128, (tokens, cols))
    x[:, ::16] = generator.choice([-127, 127], x[:, ::16].shape)
    return x.astype(np.float32)
