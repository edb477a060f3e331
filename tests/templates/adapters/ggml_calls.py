"""ggml's public functions through ctypes, for the programs in this folder that tests run inside a host."""

import ctypes
from ctypes import c_bool, c_char_p, c_float, c_int64, c_size_t, c_void_p

import numpy as np

F32, Q8_0, I32 = 0, 8, 26
USAGE_ANY, USAGE_WEIGHTS = 0, 1
NAME_BYTES = 64


class InitParameters(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]


class Ggml:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.call("cpu_init")

    def call(self, name, *arguments):
        function = self.library[f"ggml_{name}"]
        function.restype = c_int64
        types = {int: c_int64, float: c_float}
        return function(*(types[type(a)](a) if type(a) in types else a for a in arguments))

    def first_buffer_type(self):
        """The adapter's if it has joined, or else the CPU's own."""
        registry = self.call("backend_cpu_reg")
        lister = self.call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        device = self.call("backend_reg_dev_get", registry, 0)
        kind = ctypes.CFUNCTYPE(ctypes.POINTER(c_int64), c_int64)(lister)(device)[0]
        ours = kind and c_char_p(self.call("backend_buft_name", kind)).value == b"ROWLOOM"
        return kind if ours else self.call("backend_cpu_buffer_type")

    def new_weight(self, shape, kind=None, usage=USAGE_WEIGHTS):
        """An empty Q8_0 tensor in a buffer of its own. `shape` is NumPy's."""
        context = self.call("init", InitParameters(4096, None, True))
        w = self.call("new_tensor_4d", context, Q8_0, *(*shape[::-1], 1, 1)[:4])
        buffer = self.call("backend_alloc_ctx_tensors_from_buft", context, kind or self.first_buffer_type())
        self.call("backend_buffer_set_usage", buffer, usage)
        return w

    def load_weight(self, stored, **options):
        w = self.new_weight((*stored.shape[:-1], stored.shape[-1] // 34 * 32), **options)
        self.call("backend_tensor_set", w, stored.ctypes.data, 0, stored.size)
        return w

    def was_taken(self, node):
        """The adapter leaves its choice in a node's `extra`, after the name."""
        return bool(c_void_p.from_address(self.call("get_name", node) + NAME_BYTES).value)


class Context:
    """Any ggml function that takes a context is a method."""

    def __init__(self, ggml, size=64 << 20):
        self.ggml, self.handle = ggml, ggml.call("init", InitParameters(size, None, False))

    def __getattr__(self, name):
        return lambda *arguments: self.ggml.call(name, self.handle, *arguments)

    def put(self, array):
        tensor = self.new_tensor_4d(F32 if array.dtype == "f" else I32, *(*array.shape[::-1], 1, 1, 1)[:4])
        ctypes.memmove(self.ggml.call("get_data", tensor), array.tobytes(), array.nbytes)
        return tensor

    def read(self, tensor):
        size = self.ggml.call("nbytes", tensor)
        return np.frombuffer(ctypes.string_at(self.ggml.call("get_data", tensor), size), "f")

    def compute(self, *results, threads=3):
        """The first result's floats, flat."""
        graph = self.new_graph_custom(64, 0)
        for result in results:
            self.ggml.call("build_forward_expand", graph, result)
        self.graph_compute_with_ctx(graph, threads)
        return self.read(results[0])


def assert_close(found, expected, tolerance, name=""):
    assert np.abs(found - expected.ravel()).max() < tolerance * np.abs(expected).max(), name
