"""A model's operations with their memory: listed once, then run in one native call for each batch."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.memory import CACHE_LINE, reserve
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.kv_cache import KvCache
from rowloom.runtime.native.operations import KINDS, Attend, Buffer, Linear, Operation, Step
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.rope import Rope

FLOAT = 4
LEAST_CAPACITY = 8192  # positions; a whole 128K context may pass a limit on address space


class Plan:
    """Its callers answer for every shape and address in the operations."""

    def __init__(self, kernels: Kernels, context: int, batch: int) -> None:
        self.context = context
        self.batch = min(batch, context)
        self.for_outputs = False  # whether only tokens with logits need the operations added from now on
        self._library = kernels.library
        self._operations: list[Operation] = []
        self._buffers: dict[tuple[str, int], Buffer] = {}
        self._angles: dict[Rope, NDArray[np.float32]] = {}
        self._held: list[object] = []
        self._caches: list[KvCache] = []
        self._capacity = self._shared_size = self._scratch_size = 0
        self._step = Step(angles_position=-self.batch)

    def buffer(self, role: str, width: int) -> Buffer:
        """Rows for a batch. All layers share the one of each role."""
        if (role, width) not in self._buffers:
            stride = (
                -(-width * FLOAT // CACHE_LINE) | 1
            ) * CACHE_LINE  # odd, to spread over the cache's sets
            self._buffers[role, width] = Buffer(self._working_memory(self.batch * stride), stride, width)
        return self._buffers[role, width]

    def angles(self, rope: Rope) -> Buffer:
        pairs = len(rope.frequencies)
        table = self._angles.setdefault(rope, np.empty((self.batch, 2, pairs), np.float32))
        return Buffer(table.ctypes.data, table.strides[0], 2 * pairs)

    def add(self, arguments: ctypes.Structure, *together: Sequence[Linear]) -> None:
        """Append an operation, which multiplies by each group of matrices in `together` at once."""
        for linears in together:
            shapes = [(linear.w.type, linear.w.cols, self.batch) for linear in linears]
            self._need(
                sum(self._library.rowloom_activations_size(*shape) for shape in shapes),
                sum(self._library.rowloom_scratch_size(*shape) for shape in shapes),
            )
        self._held.append(arguments)
        kind = KINDS.index(type(arguments))
        self._operations.append(Operation(kind, self.for_outputs, ctypes.addressof(arguments)))

    def add_attention(self, arguments: Attend) -> None:
        """Append attention over a new cache."""
        cache = KvCache(self._library, arguments)
        self._caches.append(cache)
        self._need(cache.shared_size, cache.scratch_size)
        self.add(arguments)

    def finish(self, for_one: ThreadPool, for_several: ThreadPool) -> None:
        """End the list, and take over the pools that run it, by the tokens in a batch."""
        self._pools = for_one, for_several
        for pool in self._pools:
            pool.reserve(self._scratch_size)
        self._step.operations = (Operation * len(self._operations))(*self._operations)
        self._step.count = len(self._operations)
        self._step.shared = self._working_memory(self._shared_size)
        self._run_step = self._library["rowloom_run_step"]
        self._run_step.argtypes = [ctypes.c_void_p, ctypes.POINTER(Step)]
        self._run_step.restype = None

    def run(self, ids: int, tokens: int, position: int, logits: int, outputs: int) -> None:
        """Evaluate one batch. `ids` and `logits` are addresses."""
        if position + tokens > self._capacity:
            capacity = min(self.context, max(LEAST_CAPACITY, 2 * (position + tokens)))
            for cache in self._caches:
                cache.grow(capacity, position)
            self._capacity = capacity
        step = self._step
        if not 0 <= position - step.angles_position <= self.batch - tokens:
            step.angles_position = -self.batch  # in case of an interrupt
            for rope, table in self._angles.items():
                rope.fill(table, position)
            step.angles_position = position
        step.ids, step.tokens, step.position = ids, tokens, position
        step.logits, step.outputs = logits, outputs
        pool = self._pools[tokens > 1]
        pool.wake()
        self._run_step(pool.pointer, step)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _need(self, shared: int, scratch: int) -> None:
        self._shared_size = max(self._shared_size, shared)
        self._scratch_size = max(self._scratch_size, scratch)

    def _working_memory(self, size: int) -> int:
        memory = reserve(size, "a batch's activations", "use a smaller batch")
        self._held.append(memory)
        return memory.ctypes.data
