"""The delta rule of every target, through the C API."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from recurrent_reference import delta_inputs, delta_rule
from remote_library import launcher

NULL, SHAPE, SCRATCH, THREAD = 3, 4, 5, 6
INPUTS = ("q", "k", "v", "log_decay", "beta")


class Layer(ctypes.Structure):
    _fields_ = [
        *((name, c_int32) for name in ("key_heads", "value_heads", "key_size", "value_size")),
        ("scale", c_float),
        ("normalize", c_int32),
        ("epsilon", c_float),
    ]


class HeadVectors(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("token_stride", c_size_t), ("head_stride", c_size_t)]


class Sequence(ctypes.Structure):
    _fields_ = [
        ("tokens", c_int64),
        *((name, HeadVectors) for name in INPUTS),
        ("y", c_void_p),
        ("y_stride", c_size_t),
        ("state", c_void_p),
        ("next_state", c_void_p),
    ]


class Call:
    """One call's arguments. Inputs have gaps of NaN between their heads, and only natural alignment."""

    def __init__(self, library, sequences, states=None, scale=1.0, epsilon=None):
        self.library, self.results = library, []
        (_, key_heads, key_size), (_, value_heads, value_size) = (sequences[0][name].shape for name in "kv")
        self.layer = Layer(
            key_heads, value_heads, key_size, value_size, scale, epsilon is not None, epsilon or 0
        )
        self.sequences = (Sequence * len(sequences))()
        for index, (inputs, entry) in enumerate(zip(sequences, self.sequences, strict=True)):
            for name, values in inputs.items():
                padded = library.put(np.pad(values, [(0, 0), (0, 0), (1, 2)], constant_values=np.nan))
                setattr(entry, name, HeadVectors(padded.ctypes.data + 4, *padded.strides[:2]))
            y = library.put(np.full(inputs["v"].shape, np.nan, np.float32))
            state = library.put(np.full((value_heads, value_size, key_size), np.nan, np.float32))
            entry.tokens, entry.y, entry.y_stride = len(y), y.ctypes.data, 4 * value_heads * value_size
            entry.next_state = state.ctypes.data
            if states:
                state[:], entry.state = states[index], state.ctypes.data
            self.results.append((y, state))
        size = library.call("rowloom_delta_rule_scratch_size", library.structure(self.layer), result=c_size_t)
        self.scratch = library.put(np.full(size + 65, 255, np.uint8))[1:]
        self.scratch_size = size

    def status(self, ith=0, nth=1):
        layer, sequences = map(self.library.structure, (self.layer, self.sequences))
        arguments = layer, sequences, len(self.sequences), self.scratch, self.scratch_size, ith, nth
        return self.library.call("rowloom_delta_rule", *arguments)

    def run(self, threads=1):
        assert [self.status(ith, threads) for ith in range(threads)] == [0] * threads
        assert (self.scratch[-64:] == 255).all()
        return self.results


def assert_close(found, expected, tolerance=1e-5):
    for ours, exact in zip(found, expected, strict=True):
        assert np.abs(ours - exact).max(initial=0) <= tolerance * np.abs(exact).max(initial=0)


def random_state(seed=0, shape=(4, 64, 48)):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("epsilon", [None, 0.5])
def test_both_forms_at_any_length(library, epsilon):
    sequences = [delta_inputs(tokens, seed=tokens) for tokens in (0, 1, 2, 15, 16, 17, 31, 32, 33, 50)]
    states = [random_state(seed) for seed in range(len(sequences))]
    results = Call(library, sequences, states, 0.25, epsilon).run()
    for inputs, state, found in zip(sequences, states, results, strict=True):
        assert_close(found, delta_rule(**inputs, state=state, scale=0.25, epsilon=epsilon))


@pytest.mark.parametrize("shape", [(1, 1, 16, 32), (1, 3, 256, 32), (2, 2, 128, 160)])
def test_other_heads_from_no_state(library, shape):
    sequences = [delta_inputs(tokens, *shape) for tokens in (3, 20)]
    for inputs, found in zip(sequences, Call(library, sequences).run(), strict=True):
        assert_close(found, delta_rule(**inputs))


@pytest.fixture(scope="module", params=[3.0, 1e-5], ids=["strong", "weak"])
def long_text(request):
    """With the weak decay, small betas make the first tokens matter at the last."""
    inputs = delta_inputs(32_000, 1, 2, 64, 32, decay=request.param)
    inputs["beta"][:, 1] *= 1e-3
    return inputs, delta_rule(**inputs)


def test_the_chunked_form_does_not_drift(library, target, long_text):
    if launcher(target):
        pytest.skip("too slow in an emulator")
    inputs, (y, state) = long_text
    ((found_y, found_state),) = Call(library, [inputs]).run()
    for head in range(2):
        assert_close([found_y[:, head], found_state[head]], [y[:, head], state[head]], 2e-5)


@pytest.mark.parametrize("tokens", [16, 40])
def test_a_decay_that_forgets_everything_spoils_no_later_token(library, tokens):
    inputs = delta_inputs(tokens, decay=0.01)
    inputs["log_decay"][3, :, 0] = [-100, -1e6, -3e38, -np.inf]
    assert_close(Call(library, [inputs]).run()[0], delta_rule(**inputs))


def test_one_key_over_and_over(library):
    """Every token then corrects all before it, which is the hardest case for a chunk's triangular system."""
    inputs = delta_inputs(48, decay=0)
    inputs["k"][:], inputs["beta"][:] = inputs["k"][0], 1
    assert_close(Call(library, [inputs]).run()[0], delta_rule(**inputs))


def test_a_token_has_the_same_bits_alone_or_among_16(library):
    inputs, state = delta_inputs(16), random_state()
    ((together, last),) = Call(library, [inputs], [state], epsilon=1e-6).run()
    for token in range(16):
        alone = {name: values[token : token + 1] for name, values in inputs.items()}
        ((y, state),) = Call(library, [alone], [state], epsilon=1e-6).run()
        np.testing.assert_array_equal(y[0], together[token])
    np.testing.assert_array_equal(state, last)


def test_any_thread_count_gives_the_same_bits(library):
    sequences = [delta_inputs(tokens, 4, 12, 16) for tokens in (2, 20)]
    runs = [Call(library, sequences).run(threads) for threads in (1, 2, 3, 64)]
    assert len({b"".join(array.tobytes() for pair in run for array in pair) for run in runs}) == 1


def test_64_threads_all_get_work_from_16_heads(remote):
    call = Call(remote("generic", "F32"), [delta_inputs(1, 16, 16, 16, 128)])
    for ith in range(64):
        assert call.status(ith, 64) == 0
        assert np.isfinite(call.results[0][0]).sum() == 32 * (ith + 1)


@pytest.mark.parametrize(
    ("part", "field", "value", "status"),
    [
        *(("layer", "key_heads", count, SHAPE) for count in (0, -2, 3)),
        *(("layer", "key_size", size, SHAPE) for size in (0, 24, 272)),
        *(("layer", "value_size", size, SHAPE) for size in (0, 48, 1 << 30)),
        ("layer", "value_heads", 0, SHAPE),
        ("sequence", "tokens", -1, SHAPE),
        ("sequence", "y_stride", 1020, SHAPE),
        ("sequence", "y", None, NULL),
        ("sequence", "next_state", None, NULL),
        ("beta", "data", None, NULL),
        ("beta", "head_stride", 6, SHAPE),
        ("call", "scratch_size", 100, SCRATCH),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(remote, part, field, value, status):
    call = Call(remote("generic", "F32"), [delta_inputs(2)] * 2)
    assert call.status(1, 1) == call.status(-1, 1) == THREAD
    last = call.sequences[1]
    setattr({"layer": call.layer, "sequence": last, "beta": last.beta, "call": call}[part], field, value)
    assert call.status() == status
    assert all(np.isnan(array).all() for pair in call.results for array in pair)
