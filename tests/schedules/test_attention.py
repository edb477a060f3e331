"""Attention on every target, against NumPy in float64."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pytest

from rowloom.runtime.memory import reserve
from rowloom.runtime.native.thread_pool import ThreadPool
from single_operation import SingleOperation, lone_pool

ADJACENT, NEOX = 0, 1
TOLERANCE = 2e-3  # of a head's length; rounding the result alone to bf16 would cost as much


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    head_size: int
    rotary: int
    style: int = ADJACENT
    window: int = 0
    normed: bool = False


class Sequence:
    """Random inputs for a layer, and its cache. The cache and the shared memory start as NaN."""

    def __init__(self, library, layer, length, pool=lone_pool):
        self.library, self.layer, rng = library, layer, np.random.default_rng(length)

        def random(*shape):
            return library.put(rng.normal(0, 1.5, (*shape, layer.head_size)).astype(np.float32))

        self.q, self.k, self.v = (random(length, n) for n in (layer.heads, layer.kv_heads, layer.kv_heads))
        self.y, self.norms = library.zeros(self.q.shape, np.float32), random(2)
        turns = np.arange(length)[:, None] * np.geomspace(1, 1e-4, layer.rotary // 2)
        self.angles = library.put(np.stack([np.cos(turns), np.sin(turns)], 1).astype(np.float32))
        cache_size = library.call("rowloom_kv_cache_size", layer.kv_heads, layer.head_size, length)
        sizes = [cache_size, *self.operation(0).workspace(length)]
        self.cache, self.shared = (library.put(np.full(size + 64, 255, np.uint8)) for size in sizes[:2])
        self.pool = pool(library, int(sizes[2]))

    def operation(self, position, skipped=0):
        shape = {name: value for name, value in vars(self.layer).items() if name != "normed"}
        rows = {name: getattr(self, name)[position:] for name in ("k", "v", "angles")}
        rows |= {name: getattr(self, name)[min(position + skipped, len(self.q) - 1) :] for name in "qy"}
        q_norm, k_norm = (norm.ctypes.data if self.layer.normed else None for norm in self.norms)
        return SingleOperation(
            self.library,
            "attend",
            **shape,
            **rows,
            scale=self.layer.head_size**-0.5,
            epsilon=1e-6,
            q_norm=q_norm,
            k_norm=k_norm,
        )

    def run(self, *batches, position=0, outputs=None):
        """Attend for batches of these sizes, and return their rows of the result."""
        first = position
        for tokens in batches:
            self.operation(position, 0 if outputs is None else tokens - outputs).run(
                tokens, position, outputs, [self.cache.ctypes.data], self.pool, self.shared
            )
            position += tokens
        assert (self.cache[-64:] == 255).all() and (self.shared[-64:] == 255).all()
        return self.y[first:position].copy()

    def turned(self, x, norm):
        x, half = x.astype(float), self.layer.rotary // 2
        if self.layer.normed:
            x *= norm / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6)
        a, b = (
            np.arange(2 * half).reshape(2, half)
            if self.layer.style == NEOX
            else np.arange(2 * half).reshape(half, 2).T
        )
        cos, sin = self.angles[:, None, 0], self.angles[:, None, 1]
        x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
        return x

    def expected(self, last):
        """The last rows of the result."""
        layer, length = self.layer, len(self.q)
        q, k = self.turned(self.q, self.norms[0])[-last:], self.turned(self.k, self.norms[1])
        k, v = (np.repeat(x, layer.heads // layer.kv_heads, 1) for x in (k, self.v))
        scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / np.sqrt(layer.head_size)
        age = np.arange(length)[-last:, None] - np.arange(length)
        scores[:, (age < 0) | (age >= (layer.window or length))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)

    def check(self, y, tolerance=TOLERANCE):
        expected = self.expected(len(y))
        assert (np.linalg.norm(y - expected, axis=-1) <= tolerance * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize(
    "layer",
    [
        Layer(9, 3, 64, 64),
        Layer(7, 1, 128, 128, NEOX, normed=True),
        Layer(2, 1, 256, 256, NEOX, window=20, normed=True),
        Layer(2, 2, 80, 32, NEOX),
        Layer(5, 1, 96, 70),
        Layer(4, 2, 16, 0, window=1),
        Layer(3, 1, 22, 22),
        Layer(1, 1, 512, 512),
    ],
    ids=str,
)
def test_layers_of_every_shape(library, layer):
    sequence = Sequence(library, layer, 72)
    sequence.check(sequence.run(1, 2, 3, 4, 5, 55, 1, 1))


@pytest.mark.parametrize("window", [0, 100, 256, 300])
def test_batches_that_cross_pages_and_are_cut_into_pieces(library, window):
    sequence = Sequence(library, Layer(2, 1, 16, 16, window=window), 900)
    sequence.check(sequence.run(255, 1, 1, 250, 10, 380, 1, 2))


def test_a_batch_with_enough_rows_to_need_no_pieces(library):
    sequence = Sequence(library, Layer(12, 4, 16, 16), 300)
    sequence.check(sequence.run(300))


def test_tokens_without_outputs_only_fill_the_cache(library):
    sequence = Sequence(library, Layer(4, 2, 32, 32), 4100)
    sequence.run(4000, outputs=0)
    sequence.check(sequence.run(99, 1, position=4000, outputs=1)[-2:])
    assert not sequence.y[:-2].any()


def test_keys_with_huge_biases_keep_their_precision(library):
    sequence = Sequence(library, Layer(2, 1, 64, 0), 60)
    sequence.k[..., :4] += 200
    sequence.check(sequence.run(60), tolerance=0.03)  # keys in f16 give 0.04


def test_sums_do_not_overflow_when_all_codes_agree(library):
    sequence = Sequence(library, Layer(1, 1, 64, 0), 512)
    sequence.q[:], sequence.k[:], sequence.v[:] = 50, -50, 3e6
    sequence.check(sequence.run(512))


def test_heads_of_zeros_and_subnormals(library):
    sequence = Sequence(library, Layer(2, 2, 32, 32), 40)
    sequence.q[::3], sequence.k[::2], sequence.k[1::4], sequence.v[:, 0], sequence.v[::5, 1] = (
        0,
        0,
        1e-42,
        0,
        0,
    )
    sequence.check(sequence.run(39, 1))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_is_not_hidden(library, name):
    sequence = Sequence(library, Layer(1, 1, 32, 32), 9)
    getattr(sequence, name)[8, 0, 5] = np.nan
    y = sequence.run(8, 1)
    assert np.isfinite(y[:8]).all() and np.isnan(y[8]).any()


def test_a_rewound_cache_leaks_nothing(library):
    sequence = Sequence(library, Layer(2, 1, 32, 32), 300)
    sequence.run(245)
    clean = sequence.run(2, 1, 20, position=245)
    inputs = sequence.k.copy(), sequence.v.copy()
    sequence.k[245:], sequence.v[245::2], sequence.v[246::2] = 1e15, np.nan, np.inf
    sequence.run(55, position=245)
    sequence.k[:], sequence.v[:] = inputs
    np.testing.assert_array_equal(sequence.run(2, 1, 20, position=245), clean)


def test_a_long_cache_is_touched_only_as_far_as_it_is_used(library):
    sequence = Sequence(library, Layer(2, 2, 16, 16), 4096)
    sequence.run(100, 1)
    assert (sequence.cache[len(sequence.cache) // 16 :] == 255).all()


class Local:
    """A library in this process, which can have threads, behind the interface of a remote one."""

    def __init__(self, kernels, threads):
        self.library, self.pool, self.held = kernels.library, ThreadPool(kernels.library, threads), []

    def zeros(self, shape, dtype=np.uint8):
        return self.put(np.zeros(shape, dtype))

    def put(self, array):
        self.held.append(reserve(array.nbytes, "a test", "", False).view(array.dtype).reshape(array.shape))
        self.held[-1][...] = array
        return self.held[-1]

    def structure(self, value):
        return self.put(np.frombuffer(bytes(value), np.uint8))

    def call(self, name, *arguments):
        self.pool.wake()
        self.library[name](
            *(ctypes.c_int64(a.ctypes.data if isinstance(a, np.ndarray) else a) for a in arguments)
        )

    def pool_with(self, scratch_bytes):
        self.pool.reserve(scratch_bytes)
        return self.pool.pointer


def test_any_thread_count_gives_the_same_bits(kernels):
    def result(threads):
        library = Local(kernels, threads)
        y = Sequence(library, Layer(9, 3, 64, 64), 1300, Local.pool_with).run(512, 500, 270, 15, 1, 1, 1)
        library.pool.close()
        return y

    alone = result(1)
    for threads in (2, 3, 26):
        np.testing.assert_array_equal(result(threads), alone)
