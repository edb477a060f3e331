"""rowloom_attention on every target, against NumPy in float64 on what `gguf` reads from the cache."""

from ctypes import Structure, c_float, c_int32, c_int64, c_size_t, c_void_p
from functools import reduce
from itertools import pairwise

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from attention_reference import assert_close, causal_bias, channel_factors, reference
from paged_layer import filled

OK, TYPE, NULL, SHAPE, SCRATCH, THREAD, INDEX = 0, 2, 3, 4, 5, 6, 7
CACHE_TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0"]


@pytest.fixture(params=[3, 17], ids=["floats", "codes"])
def tokens(request):
    """Few rows multiply floats, and many multiply codes."""
    return request.param


class Strides(Structure):
    _fields_ = [(name, c_size_t) for name in ("token", "head", "sequence")]

    @classmethod
    def of(cls, array):
        """Of an array [sequence][token][head][...]."""
        sequence, token, head = (
            step * (n > 1) for step, n in zip(array.strides, array.shape[:3], strict=False)
        )
        return cls(token, head, sequence)


class Cache(Structure):
    _fields_ = [("type", c_int32), ("head_size", c_int32), ("data", c_void_p), ("strides", Strides)]


class Job(Structure):
    _fields_ = [
        *((name, c_int64) for name in ("sequences", "tokens", "positions")),
        *[("heads", c_int32), ("kv_heads", c_int32), ("scale", c_float), ("soft_cap", c_float)],
        *[("q", c_void_p), ("q_strides", Strides), ("k", Cache), ("v", Cache)],
        *[("y", c_void_p), ("y_strides", Strides), ("mask", c_void_p), ("mask_strides", Strides)],
        *[("sinks", c_void_p), ("cells", c_void_p), ("cells_stride", c_size_t), ("cell_count", c_int64)],
    ]


class Case:
    """Random inputs, all [sequence][token or position][head][element]. Change them, then `describe`."""

    def __init__(self, library, tokens, positions, heads=(4, 2), sizes=(32, 32), sequences=1):
        self.library, self.rng = library, np.random.default_rng(positions)
        self.q = self.random(sequences, tokens, heads[0], sizes[0])
        self.k, self.v = (self.random(sequences, positions, heads[1], size) for size in sizes)
        self.mask = np.broadcast_to(causal_bias(tokens, positions)[:, None], (1, tokens, 1, positions)).copy()
        self.sinks, self.soft_cap = None, 0.0

    def random(self, *shape):
        return self.rng.normal(0, 1.5, shape).astype(np.float32)

    def describe(self, key_type="F16", value_type=None):
        put, (sequences, tokens, heads, size) = self.library.put, self.q.shape
        job = self.job = Job(
            sequences, tokens, self.k.shape[1], heads, self.k.shape[2], size**-0.5, self.soft_cap
        )
        job.k, self.k = self._store(self.k, key_type)
        job.v, self.v = self._store(self.v, value_type or key_type)
        self.y = put(np.full((sequences, tokens, heads, self.v.shape[3] + 1), 7, np.float32))
        arrays = {"q": put(self.q), "y": self.y}
        if self.mask is not None:
            self.mask = arrays["mask"] = put(self.mask.astype(np.float16))
        for name, array in arrays.items():
            setattr(job, name, array.ctypes.data)
            setattr(job, f"{name}_strides", Strides.of(array))
        if self.sinks is not None:
            job.sinks = put(self.sinks).ctypes.data
        return self

    def _store(self, x, name):
        kind = gguf.GGMLQuantizationType[name]
        stored = self.library.put(gguf.quants.quantize(x, kind).view(np.uint8))
        cache = Cache(kind, x.shape[3], stored.ctypes.data, Strides.of(stored))
        return cache, gguf.quants.dequantize(stored, kind).copy()

    def call(self, size, ith=0, nth=1):
        scratch = filled(self.library, size + 65)
        job = self.library.structure(self.job)
        status = self.library.call("rowloom_attention", job, scratch[1:], size, ith, nth)
        assert (scratch[-64:] == 255).all() and (self.y[..., -1] == 7).all()
        return status

    def scratch_size(self):
        job = self.library.structure(self.job)
        return self.library.call("rowloom_attention_scratch_size", job, result=c_size_t)

    def run(self, nth=1):
        self.y[:] = 7
        assert [self.call(self.scratch_size(), ith, nth) for ith in range(nth)] == [OK] * nth
        return self.y[..., :-1].copy()

    def expected(self):
        masks = np.zeros((1, 1, 1, 1)) if self.mask is None else self.mask
        masks = np.broadcast_to(masks.swapaxes(1, 2), (len(self.q), *masks.swapaxes(1, 2).shape[1:]))
        inputs = zip(self.q, self.k, self.v, masks, strict=True)
        return np.stack([reference(*each, self.job.scale, self.soft_cap, self.sinks) for each in inputs])

    def check(self):
        assert_close(self.run(), self.expected())


@pytest.mark.parametrize(("key_type", "value_type"), list(pairwise([*CACHE_TYPES, CACHE_TYPES[0]])))
def test_caches_of_every_type(library, tokens, key_type, value_type):
    Case(library, tokens, 277, sizes=(96, 64), sequences=2).describe(key_type, value_type).check()


@pytest.mark.parametrize("sizes", [(1, 3), (40, 72), (512, 512)])
def test_heads_of_any_size_without_a_mask(library, tokens, sizes):
    case = Case(library, tokens, 35, (2, 2), sizes)
    case.mask = None
    case.describe().check()


def test_masks_that_add_and_hide_by_head_with_sinks_and_a_soft_cap(library, tokens):
    case = Case(library, tokens, 300, sequences=2)
    case.mask, case.sinks, case.soft_cap = case.random(2, tokens, 4, 300), case.random(4) + 3, 3.0
    case.mask[case.random(2, tokens, 4, 300) > 0] = -np.inf
    case.describe().check()


def test_hidden_positions_may_hold_anything_and_a_query_may_see_none(library, tokens):
    case = Case(library, tokens, 600)
    hidden = np.r_[0:2, 9, 100:530, 541]
    case.mask[..., hidden] = case.mask[:, 2] = -np.inf
    clean = case.describe().run()
    assert_close(clean, case.expected())
    assert not clean[:, 2].any()
    case.k[:, hidden[::2]] = case.v[:, hidden[1::2]] = np.nan
    case.k[:, hidden[1::2], :, 3] = case.v[:, hidden[::2], :, 3] = 6e4
    assert_array_equal(case.describe().run(), clean)


@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_shows_only_in_the_queries_that_see_it(library, tokens, name):
    case = Case(library, tokens, 40)
    getattr(case, name)[0, -1, :, 5] = np.nan
    y = case.describe().run()[0]
    assert np.isfinite(y[:-1]).all() and np.isnan(y[-1]).any(-1).all()


def test_sequences_may_pick_their_cells_from_one_cache(library, tokens):
    case = Case(library, tokens, 300, sequences=2)
    cells = np.stack([np.r_[150:300, 0:100], case.rng.permutation(300)[:250]]).astype(np.int32)
    cells[0, 245:] = -1
    case.mask = np.where(cells < 0, -np.inf, 0)[:, None, None].repeat(tokens, 1)
    job = case.describe().job
    job.k.strides.sequence = job.v.strides.sequence = 0
    job.cells, job.cells_stride = library.put(cells).ctypes.data, cells.strides[0]
    job.positions, job.cell_count = 250, 300
    case.k, case.v = case.k[0, cells], case.v[0, cells]
    case.check()
    job.cell_count = 299
    assert case.call(case.scratch_size()) == INDEX


@pytest.mark.parametrize("factor", [2.0**10, 2.0**-10])
def test_a_few_channels_may_dwarf_the_rest_or_be_dwarfed(library, factor):
    case, factors = Case(library, 9, 290, sizes=(64, 64)), channel_factors(64, factor)
    case.q, case.k, case.v = case.q / factors, case.k * factors, case.v * factors
    assert_close(case.describe().run() / factors, case.expected() / factors, 6e-3)


@pytest.mark.parametrize(("tokens", "positions"), [(1, 700), (140, 280)])
def test_any_thread_count_gives_the_same_bits(library, tokens, positions):
    case = Case(library, tokens, positions, (3, 1), (16, 16))
    case.mask[0, :, 0] = causal_bias(tokens, positions, window=50 if tokens > 1 else 0)
    case.k[..., 5] *= 50
    alone = case.describe().run()
    assert_close(alone, case.expected(), 0.03)
    assert_array_equal(case.run(5), alone)


REFUSED = [
    ("k.type", 12, TYPE),
    ("v.type", -1, TYPE),
    *((name, None, NULL) for name in ("q", "y", "k.data", "v.data")),
    *((name, 0, SHAPE) for name in ("heads", "kv_heads", "positions", "k.head_size", "y_strides.head")),
    *((name, -1, SHAPE) for name in ("tokens", "sequences", "v.head_size")),
    *((name, 1 << 40, SHAPE) for name in ("tokens", "sequences", "positions", "k.strides.token")),
    *((name, 1 << 63, SHAPE) for name in ("q_strides.token", "v.strides.head", "mask_strides.token")),
    *(
        (name, 3, SHAPE)
        for name in ("kv_heads", "q_strides.head", "k.strides.token", "mask", "sinks", "v.data")
    ),
    ("k.head_size", 48, SHAPE),
    ("v.head_size", 544, SHAPE),
    ("scale", np.nan, SHAPE),
]


def test_bad_arguments_are_refused_and_nothing_is_written(library):
    case = Case(library, 2, 9).describe("Q8_0")
    size, good = case.scratch_size(), bytes(case.job)
    assert [case.call(size - 1), case.call(size, 2, 2), case.call(size, -1)] == [SCRATCH, THREAD, THREAD]
    for path, value, status in REFUSED:
        case.job = Job.from_buffer_copy(good)
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, case.job), name, value)
        assert case.call(size) == status, path
    assert library.call("rowloom_attention", 0, case.y, size, 0, 1) == NULL
    for name in ("tokens", "sequences"):
        case.job = Job.from_buffer_copy(good)
        setattr(case.job, name, 0)
        assert case.call(size) == OK
    assert (case.y == 7).all()
