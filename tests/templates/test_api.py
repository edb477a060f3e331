"""The functions of rowloom.h, called as a C program would."""

import ctypes
import json
import shutil
import subprocess
from ctypes import c_char_p, c_int32, c_int64, c_size_t
from pathlib import Path

import gguf
import numpy as np
import pytest

from remote_library import compile_program, launcher
from remote_weights import Routing
from rowloom.codegen import build
from rowloom.runtime import Kernels, Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.abi import Weights

OK, CPU, TYPE, NULL, SHAPE, SCRATCH, THREAD, INDEX = range(8)
Q8_0, Q8_0_R8 = 8, 208
EXPERTS, ROWS, COLS, TOKENS, USED = 5, 40, 96, 9, 2
PRODUCT = "y y_stride scratch scratch_size ith nth"
PARAMETERS = {
    "repack": "w to_type to to_stride ith nth",
    "dequantize": "w rows_out rows_stride ith nth",
    "get_rows": "w row_ids count rows_out rows_stride ith nth",
    "matmul": f"w x x_stride tokens {PRODUCT}",
    "quantize_activations": "type x x_stride cols tokens activations activations_size ith nth",
    "matmul_quantized": f"w activations activations_size tokens {PRODUCT}",
    "expert_matmul": f"w routing x x_stride tokens {PRODUCT}",
}


class Calls:
    """Good arguments for every function, by name. Rows, tokens, slots and experts have gaps between them."""

    def __init__(self, folder, tokens=TOKENS):
        self.library, random = ctypes.CDLL(str(folder / "librowloom.so")), np.random.default_rng(0)
        stored = gguf.quants.quantize(random.normal(size=(EXPERTS, ROWS + 1, COLS + 32)).astype("f"), Q8_0)
        self.exact = gguf.quants.dequantize(stored, Q8_0)[:, :ROWS, :COLS]
        self.x = random.normal(size=(tokens, USED + 1, COLS + 3)).astype("f")
        self.y = np.full((tokens, USED + 1, ROWS + 5), 7, "f")
        self.ids = random.integers(-1, EXPERTS, (tokens, USED + 1), "i")
        self.rows_out = np.full((ROWS, COLS + 1), 7, "f")
        self.values = {
            **dict(type=Q8_0, data=stored, rows=ROWS, cols=COLS, row_stride=stored.strides[1], w=Weights),
            **dict(x=self.x, x_stride=self.x.strides[0], y=self.y, y_stride=self.y.strides[0], tokens=tokens),
            **dict(to_type=Q8_0_R8, to=np.zeros(stored[0].size, "B"), to_stride=0, ith=0, nth=1),
            **dict(rows_out=self.rows_out, rows_stride=self.rows_out.strides[0]),
            **dict(row_ids=np.array([39, 0, 39], "i"), count=3),
            **dict(
                routing=Routing, experts=EXPERTS, expert_stride=stored.strides[0], used=USED, ids=self.ids
            ),
            **dict(
                ids_stride=self.ids.strides[0],
                x_slot_stride=self.x.strides[1],
                y_slot_stride=self.y.strides[1],
            ),
        }
        for name in ("scratch", "activations"):
            size = self.ask(f"{name}_size", Q8_0, COLS, tokens)
            self.values |= {name: np.zeros(size, "B"), f"{name}_size": size}

    def ask(self, name, *arguments, result=c_size_t):
        function = self.library[f"rowloom_{name}"]
        function.restype = result
        return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))

    def __call__(self, function, **changes):
        values = self.values | changes

        def value(name):
            found = values[name]
            if isinstance(found, type):
                return ctypes.pointer(found(*(value(field) for field, _ in found._fields_)))
            return found.ctypes.data if isinstance(found, np.ndarray) else found

        return self.ask(function, *map(value, PARAMETERS[function].split()), result=c_int32)

    def shared(self, function, nth, **changes):
        assert [self(function, ith=ith, nth=nth, **changes) for ith in range(nth)] == [OK] * nth


def assert_product(found, expected):
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()


@pytest.fixture
def calls(native_build):
    return Calls(native_build)


@pytest.mark.parametrize("tokens", [1, TOKENS, 600])
@pytest.mark.parametrize("nth", [1, 3, 48])
def test_one_step_and_two_give_the_same_bits_with_strides(native_build, tokens, nth):
    calls = Calls(native_build, tokens)
    calls.shared("matmul", 1)
    whole = calls.y.copy()
    assert_product(whole[:, 0, :ROWS], calls.x[:, 0, :COLS] @ calls.exact[0].T)
    assert (whole[:, 0, ROWS:] == 7).all() and (whole[:, 1:] == 7).all()
    for steps in (["matmul"], ["quantize_activations", "matmul_quantized"]):
        calls.y[:] = 7
        for step in steps:
            calls.shared(step, nth)
        assert (calls.y == whole).all()


def test_activations_serve_another_matrix(calls):
    calls.shared("quantize_activations", 2)
    calls.shared("matmul_quantized", 2, data=calls.values["data"][3], rows=13)
    assert_product(calls.y[:, 0, :13], calls.x[:, 0, :COLS] @ calls.exact[3, :13].T)


@pytest.mark.parametrize("tokens", [1, 2, TOKENS, 1500])
@pytest.mark.parametrize("shared_input", [False, True])
def test_experts(native_build, tokens, shared_input):
    calls, results = Calls(native_build, tokens), []
    calls.ids[0, :USED] = 2  # one expert twice
    calls.ids[1:2, 0] = -1
    for nth in (1, 3, 48):
        calls.y[:] = 7
        calls.shared("expert_matmul", nth, **({"x_slot_stride": 0} if shared_input else {}))
        results.append(calls.y.copy())
    ids, x = calls.ids[:, :USED], calls.x[:, : 1 if shared_input else USED, :COLS, None]
    assert_product(calls.y[:, :USED, :ROWS], (calls.exact[ids] @ x)[..., 0] * (ids >= 0)[..., None])
    assert not calls.y[:, :USED, :ROWS][ids < 0].any()
    assert (calls.y[:, USED:] == 7).all() and (calls.y[..., ROWS:] == 7).all()
    assert all((result == calls.y).all() for result in results)


def test_rows_with_strides(calls):
    calls.shared("repack", 3, to_stride=120)
    for layout in ({}, {"type": Q8_0_R8, "data": calls.values["to"], "row_stride": 120}):
        calls.rows_out[:] = 7
        calls.shared("dequantize", 3, **layout)
        assert (calls.rows_out[:, :COLS] == calls.exact[0]).all() and (calls.rows_out[:, COLS] == 7).all()
        calls.shared("get_rows", 2, **layout)
        assert (calls.rows_out[:3, :COLS] == calls.exact[0, [39, 0, 39]]).all()


def test_no_tokens_are_no_work(calls):
    for function in ("matmul", "quantize_activations", "matmul_quantized", "expert_matmul"):
        assert calls(function, tokens=0) == OK
    assert calls("expert_matmul", used=0) == OK
    assert (calls.y == 7).all()


POINTERS = ["w", "data", "to", "rows_out", "row_ids", "x", "y", "scratch", "activations", "routing", "ids"]
BAD_ARGUMENTS = [
    *((name, 0, NULL) for name in POINTERS),
    *(("type", value, TYPE) for value in (-1, 26, 1 << 30)),
    ("to_type", Q8_0, TYPE),
    *(("cols", value, SHAPE) for value in (0, -32, 95, 1 << 40)),
    *(("rows", value, SHAPE) for value in (0, -8, 1 << 40)),
    *((name, value, SHAPE) for name in ("tokens", "count", "used", "experts") for value in (-1, 1 << 40)),
    *((name, value, SHAPE) for name in ("row_stride", "to_stride", "expert_stride") for value in (34, -34)),
    *(
        (f"{name}_stride", value, SHAPE)
        for name in ("x", "y", "rows", "x_slot", "y_slot")
        for value in (4, 1001, -4096)
    ),
    *(("ids_stride", value, SHAPE) for value in (13, -12)),
    ("y_stride", 4 * ROWS, None),  # room for one slot only
    *((name, 63, SCRATCH) for name in ("scratch_size", "activations_size")),
    *((name, value, THREAD) for name, value in (("ith", -1), ("ith", 1), ("nth", 0))),
    *(("row_ids", np.array([0, 0, value], "i"), INDEX) for value in (-1, ROWS)),
    *(("ids", np.array([[0, 0, 0]] * (TOKENS - 1) + [[0, value, 0]], "i"), INDEX) for value in (-2, EXPERTS)),
]


def test_bad_arguments_are_errors_and_write_nothing(calls):
    members = {"w": " ".join(dict(Weights._fields_)), "routing": " ".join(dict(Routing._fields_))}
    for name, value, status in BAD_ARGUMENTS:
        users = [
            function
            for function, text in PARAMETERS.items()
            if any(name in (word, *members.get(word, "").split()) for word in text.split())
        ]
        assert users
        for function in users if status else ["expert_matmul"]:
            assert calls(function, **{name: value}) == (status or SHAPE), (function, name, value)
    assert (calls.y == 7).all() and (calls.rows_out == 7).all() and not calls.values["to"].any()


def test_a_byte_too_few_is_an_error(calls):
    for name in ("scratch_size", "activations_size"):
        assert calls("matmul_quantized", **{name: calls.values[name] - 1}) == SCRATCH
    assert calls("matmul", type=Q8_0_R8, rows=12) == SHAPE


def test_queries(calls):
    assert [calls.ask("row_size", Q8_0, cols) for cols in (64, 0, -32, 33)] == [68, 0, 0, 0]
    for query in ("scratch_size", "activations_size"):
        assert [calls.ask(query, *bad) for bad in ((-1, 32, 1), (Q8_0, 33, 1), (Q8_0, 32, -1))] == [0] * 3
        sizes = [calls.ask(query, Q8_0, COLS, tokens) for tokens in range(700)]
        assert sizes == sorted(sizes)
    assert calls.ask("type", -1) == 0
    assert calls.ask("fastest_layout", Q8_0, 3, 32, result=c_int32) == Q8_0
    assert len({calls.ask("status_message", status, result=c_char_p) for status in range(9)}) == 9


@pytest.mark.parametrize("target", ["native", "avx2", "neon"])
def test_no_function_touches_a_byte_outside_its_buffers(target, formats, kernels, tmp_path):
    target, formats = (kernels.target, formats) if target == "native" else (target, "Q8_0,F32")
    command, folder = launcher(target), build(target, formats, static=True)
    source = Path(__file__).with_name("guarded_calls.c")
    program = compile_program(source, target, tmp_path, f"-I{folder}", folder / "librowloom.a")
    names = json.loads((folder / "manifest.json").read_bytes())["formats"]
    ids = [str(tensor_type(name).id) for name in names]
    done = subprocess.run([*command, program, *ids], capture_output=True, text=True)
    assert done.stdout.split() == [*names, *names, "done"], (done.returncode, done.stdout[-100:])


def test_two_copies_in_one_process(kernels, native_build, tmp_path):
    shutil.copytree(native_build, tmp_path / "copy")
    ctypes.CDLL(str(native_build / "librowloom.so"), ctypes.RTLD_GLOBAL)
    other = Kernels.load(build("generic", "F32"))
    w, x = Tensor(np.eye(32, dtype="f"), "F32", 32, 32), np.arange(32, dtype="f")
    assert other.target == "generic" and not other.library.rowloom_row_size(Q8_0, 32)
    for library in (kernels, other, Kernels.load(tmp_path / "copy")):
        assert (library.matmul(w, x, threads=2) == x).all()
