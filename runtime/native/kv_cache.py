"""The memory of one layer's keys and values."""

import copy
import ctypes
from collections.abc import Callable
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.memory import reserve

LEAST_CAPACITY = 8192  # positions; a whole 128K context may pass a limit on address space


class KvCache:
    """It takes memory only as positions are used, and a longer cache starts with the bytes of a shorter."""

    def __init__(self, library: ctypes.CDLL, kv_heads: int, head_size: int) -> None:
        size = library.rowloom_kv_cache_size
        size.restype, size.argtypes = ctypes.c_size_t, [ctypes.c_int32, ctypes.c_int32, ctypes.c_int64]
        self._size: Callable[[int], int] = lambda positions: size(kv_heads, head_size, positions)
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._capacity = self._held = self._address = 0

    def prepare(self, position: int, tokens: int) -> int:
        if position + tokens > self._capacity:
            self._move(max(LEAST_CAPACITY, 2 * (position + tokens)))
        self._held = position + tokens
        return self._address

    def restorable(self, length: int) -> int:
        return length

    def rewind(self, length: int) -> None:
        self._held = length

    def checkpoint(self, length: int) -> None:
        pass

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._move(self._capacity)
        return twin

    def _move(self, capacity: int) -> None:
        purpose = f"one layer's KV cache of {capacity} tokens"
        # Huge pages would waste up to 2 MB in every layer.
        memory = reserve(self._size(capacity), purpose, "use a shorter context (-c)", huge_pages=False)
        used = self._size(self._held)
        memory[:used] = self._memory[:used]
        self._memory, self._address, self._capacity = memory, memory.ctypes.data, capacity
