"""Calling the runtime's attention directly, as templates/attention/attention.h.j2 declares it."""

import ctypes
from ctypes import Structure, c_float, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

import numpy as np

from attention_reference import causal_bias, reference
from rowloom.runtime.memory import reserve
from rowloom.runtime.native.thread_pool import ThreadPool

ADJACENT, NEOX = 0, 1
EPSILON = 1e-6
ROWS = ("q", "k", "v", "y", "angles", "query_factors")


class Job(Structure):
    _fields_ = [
        *((name, c_int32) for name in ("heads", "kv_heads", "head_size", "rotary", "style", "window")),
        ("normalize_values", c_int32),
        *((name, c_float) for name in ("scale", "soft_cap", "epsilon")),
        *((name, c_void_p) for name in ("q_norm", "k_norm", "sinks", "page_offset", "segments")),
        ("segment_count", c_int64),
        *((name, c_void_p) for name in ROWS),
        *((f"{name}_stride", c_size_t) for name in ROWS),
    ]


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int
    rotary: int = 0
    style: int = ADJACENT
    window: int = 0
    soft_cap: float = 0.0
    normalize_values: bool = False
    normed: bool = False
    sinks: bool = False
    query_factors: bool = False


def lone_pool(library, scratch_bytes):
    pool = library.zeros(library.call("rowloom_pool_bytes", 1, result=c_size_t))
    library.call("rowloom_pool_set", pool, 1, filled(library, scratch_bytes), scratch_bytes)
    return pool


def filled(library, size):
    """Memory that reads as NaN."""
    memory = library.zeros(size)
    memory[:] = 255
    return memory


def rms_normed(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON)


class Layer:
    """Random inputs for some sequences of one length, and their pages, which start as NaN."""

    def __init__(self, library, shape, length, sequences=1, pool=lone_pool):
        self.library, self.shape, self.length, rng = library, shape, length, np.random.default_rng(length)

        def random(*sizes):
            return library.put(rng.normal(0, 1.5, sizes).astype(np.float32))

        rows, size = sequences * length, shape.head_size
        self.q, self.k, self.v = (random(rows, n, size) for n in (shape.heads, *[shape.kv_heads] * 2))
        self.y = library.zeros(self.q.shape, np.float32)
        self.q_norm, self.k_norm, self.sinks = random(size), random(size), random(shape.heads)
        self.query_factors = library.put(rng.uniform(0.5, 1.5, rows).astype(np.float32))
        turns = np.arange(rows)[:, None] % length * np.geomspace(1, 1e-4, shape.rotary // 2)
        self.angles = library.put(np.stack([np.cos(turns), np.sin(turns)], 1).astype(np.float32))

        count = -(-length // library.call("rowloom_kv_page_positions"))
        page_size = library.call("rowloom_kv_page_size", shape.kv_heads, size, result=c_size_t)
        self.pages = filled(library, (sequences, count, page_size + 64))
        addresses = [[page.ctypes.data for page in pages] for pages in self.pages]
        self.tables = list(library.put(np.array(addresses, np.uint64)))
        self.shared = library.zeros(library.call("rowloom_attend_shared_size", size, result=c_size_t))
        self.pool = pool(library, library.call("rowloom_attend_scratch_size", size, result=c_size_t))

    def step(self, *segments, stores=True):
        """One call. A segment is (sequence, position, tokens, outputs)."""
        shape, table = self.shape, []
        for sequence, position, tokens, outputs in segments:
            first, pages = sequence * self.length + position, self.tables[sequence]
            table.append([position, tokens, first, outputs, first + tokens - outputs, pages.ctypes.data])
        job = Job(shape.heads, shape.kv_heads, shape.head_size, shape.rotary, shape.style, shape.window)
        job.normalize_values, job.soft_cap = shape.normalize_values, shape.soft_cap
        job.scale, job.epsilon = shape.head_size**-0.5, EPSILON
        job.segments, job.segment_count = self.library.put(np.array(table, np.int64)).ctypes.data, len(table)
        given = {"k": stores, "v": stores, "q_norm": shape.normed, "k_norm": shape.normed}
        given |= {"sinks": shape.sinks, "query_factors": shape.query_factors}
        for name in (*ROWS, "q_norm", "k_norm", "sinks"):
            if given.get(name, True):
                setattr(job, name, getattr(self, name).ctypes.data)
        for name in ROWS:
            setattr(job, f"{name}_stride", getattr(self, name).strides[0])
        self.library.call("rowloom_pool_attend", self.pool, self.library.structure(job), self.shared)
        assert (self.pages[..., -64:] == 255).all()

    def run(self, *batches, position=0, sequence=0):
        """Attend for batches of these sizes, and return their rows of the result."""
        first = sequence * self.length + position
        for tokens in batches:
            self.step((sequence, position, tokens, tokens))
            position += tokens
        return self.y[first : first + sum(batches)].copy()

    def expected(self, last=None):
        """The result for the first sequence, or for its last tokens."""
        shape, rows, last = self.shape, slice(self.length), last or self.length
        q, k = self._turned(self.q[rows], self.q_norm), self._turned(self.k[rows], self.k_norm)
        if shape.query_factors:
            q *= self.query_factors[rows, None, None]
        v = rms_normed(self.v[rows].astype(float)) if shape.normalize_values else self.v[rows]
        bias, sinks = causal_bias(last, self.length, shape.window), self.sinks if shape.sinks else None
        return reference(q[-last:], k, v, bias, shape.head_size**-0.5, shape.soft_cap, sinks)

    def _turned(self, x, norm):
        x, half = x.astype(float), self.shape.rotary // 2
        if self.shape.normed:
            x = rms_normed(x) * norm
        elements = np.arange(2 * half)
        a, b = elements.reshape(2, half) if self.shape.style == NEOX else elements.reshape(half, 2).T
        cos, sin = (self.angles[: len(x), None, which] for which in (0, 1))
        x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
        return x


class Threaded:
    """A library in this process, which can have threads, behind the interface of a remote one."""

    def __init__(self, kernels, threads):
        self.library, self.pool, self.held = kernels.library, ThreadPool(kernels.library, threads), []

    def zeros(self, shape, dtype=np.uint8):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.held.append(reserve(size, "a test", "", False).view(dtype).reshape(shape))
        return self.held[-1]

    def put(self, array):
        copy = self.zeros(array.shape, array.dtype)
        copy[...] = array
        return copy

    def structure(self, value):
        return self.put(np.frombuffer(bytes(value), np.uint8))

    def call(self, name, *arguments, result=c_int32):
        self.pool.wake()
        function = self.library[name]
        function.restype = result
        return function(
            *(ctypes.c_int64(a.ctypes.data if isinstance(a, np.ndarray) else a) for a in arguments)
        )

    def pool_with(self, scratch_bytes):
        self.pool.reserve(scratch_bytes)
        return self.pool.pointer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.pool.close()
