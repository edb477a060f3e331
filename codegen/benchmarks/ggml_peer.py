"""Times a peer's libggml on the same products, in a child process, as it aborts on what it cannot do."""

import ctypes
import sys
import time
from ctypes import c_bool, c_char, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from rowloom.codegen.benchmarks.cold_weights import ColdWeights
from rowloom.codegen.system.child import Child, serve
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.memory import reserve


class GgmlPeer:
    def __init__(self, library: Path) -> None:
        self._library = str(library.resolve(strict=True))
        self._child: Child | None = None
        if self._ask() is None:
            raise RowloomError(f"{library} is no ggml that computes; give libggml.so or libggml-cpu.so")

    def seconds(
        self, format: str, rows: int, cols: int, tokens: int, threads: int, count: int
    ) -> float | None:
        """For `count` products, activation quantisation included. None if the peer cannot do them."""
        return self._ask(format, rows, cols, tokens, threads, count)

    def _ask(self, *request: object) -> float | None:
        self._child = self._child or Child(__name__, self._library, silent=True)
        try:
            seconds: float | None = self._child.ask(*request)
        except ChildProcessError:
            self.close()
            return None
        return seconds

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (("work_size", c_size_t), ("work", c_void_p), ("rest", c_char * 256))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _Parameters),
    "free": (None, c_void_p),
    "type_name": (c_char_p, c_int),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "graph_compute": (c_int, c_void_p, c_void_p),
}


class _Ggml:
    def __init__(self, path: str) -> None:
        self.library, self.weights, self.filled = ctypes.CDLL(path), ColdWeights(), ("", 0, 0)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self.library, f"ggml_{name}")
            function.restype, function.argtypes = result, arguments
        self.arena, self.work = (reserve(1 << 30, "the peer", "free some memory") for _ in range(2))
        self.data_offset = self._find_data_offset()

    def _find_data_offset(self) -> int:
        """Where a ggml_tensor keeps its data pointer, which differs between versions."""
        context = self.library.ggml_init(_Parameters(self.arena.size, self.arena.ctypes.data, False))
        tensor = self.library.ggml_new_tensor_2d(context, 0, 1, 1)
        offset = 8 * list((c_void_p * 64).from_address(tensor)).index(self.library.ggml_get_data(tensor))
        self.library.ggml_free(context)
        return offset

    def seconds(
        self, format: str, rows: int, cols: int, tokens: int, threads: int, count: int
    ) -> float | None:
        ggml = self.library
        if self.filled != (format, rows, cols):
            self.filled = (format, rows, cols)
            self.weights.fill(*self.filled)
        matrices = self.weights.take(count)
        if (ggml.ggml_type_name(matrices[0].type.id) or b"").upper() != format.encode():
            return None
        context = ggml.ggml_init(_Parameters(self.arena.size, self.arena.ctypes.data, True))

        def placed(tensor: int, data: np.ndarray) -> int:
            c_void_p.from_address(tensor + self.data_offset).value = data.ctypes.data
            return tensor

        x = np.random.default_rng(0).standard_normal((tokens, cols), np.float32)
        y, graph = np.ones((tokens, rows), np.float32), ggml.ggml_new_graph(context)
        for w in matrices:
            left = placed(ggml.ggml_new_tensor_2d(context, w.type.id, cols, rows), w.data)
            right = placed(ggml.ggml_new_tensor_2d(context, 0, cols, tokens), x)
            ggml.ggml_build_forward_expand(graph, placed(ggml.ggml_mul_mat(context, left, right), y))
        plan = ggml.ggml_graph_plan(graph, threads, None)
        plan.work, self.work[: plan.work_size] = self.work.ctypes.data, 0
        ggml.ggml_graph_compute(graph, ctypes.byref(plan))  # wakes the threads
        start = time.perf_counter()
        failed = ggml.ggml_graph_compute(graph, ctypes.byref(plan))
        seconds = time.perf_counter() - start
        ggml.ggml_free(context)
        return None if failed else seconds


if __name__ == "__main__":
    peer = _Ggml(sys.argv[1])
    serve(lambda *request: peer.seconds(*request) if request else 0)
