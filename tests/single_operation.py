"""Running one operation of a step in a `RemoteLibrary`, which is how tests reach the internal operators."""

import ctypes

import numpy as np

from rowloom.runtime.native.operators import Operators


def lone_pool(library, scratch_bytes):
    """The address of a pool of one thread."""
    pool = library.zeros(library.call("rowloom_pool_bytes", 1, result=ctypes.c_size_t))
    library.call("rowloom_pool_set", pool, 1, library.zeros(scratch_bytes), scratch_bytes)
    return pool.ctypes.data


class SingleOperation:
    """Arrays among the arguments must lie in the library's arena. Their first axis is the token."""

    def __init__(self, library, name, **arguments):
        self._library, self._operators = library, Operators(library.manifest)
        values = {field: self._native(name, field, value) for field, value in arguments.items()}
        self._operation = self._put(
            "step_operation",
            kind=self._operators[name].kind,
            outputs_only=True,
            arguments=library.structure(self._operators.arguments(name, **values)).ctypes.data,
        )

    def _native(self, name, field, value):
        if isinstance(value, list):
            return [self._native(name, field, each) for each in value]
        if not isinstance(value, np.ndarray):
            return value
        if self._operators[name].role(field) == "setting":
            return value.ctypes.data
        return self._operators.rows(value.ctypes.data, value.strides[0], int(np.prod(value.shape[1:])))

    def _put(self, structure, **fields):
        return self._library.structure(self._operators.structures[structure](**fields)).ctypes.data

    def workspace(self, tokens):
        """Bytes of shared memory and of each thread's scratch."""
        sizes = self._library.zeros(2, np.int64)
        self._library.call("rowloom_step_workspace", self._operation, tokens, sizes)
        return sizes.tolist()

    def run(self, tokens, position=0, outputs=None, memories=(), pool=None, shared=None):
        """Run it for one sequence. `memories` are addresses."""
        library, (shared_size, scratch_size) = self._library, self.workspace(tokens)
        counts = {"tokens": tokens, "outputs": tokens if outputs is None else outputs}
        table = library.put(np.array(memories, np.int64)).ctypes.data
        step = self._put(
            "rowloom_step",
            operations=self._operation,
            operation_count=1,
            segments=self._put("step_segment", position=position, memories=table, **counts),
            segment_count=1,
            shared=(library.zeros(shared_size) if shared is None else shared).ctypes.data,
            **counts,
        )
        library.call("rowloom_run_step", pool or lone_pool(library, scratch_size), step)
