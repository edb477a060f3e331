"""The memory of one layer's keys and values."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.memory import reserve
from rowloom.runtime.native.operations import Attend


class KvCache:
    """It takes memory only as positions are used, and a longer cache starts with the bytes of a shorter."""

    def __init__(self, library: ctypes.CDLL, attention: Attend) -> None:
        self._library = library
        self._attention = attention
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        _, self.shared_size, self.scratch_size = self._sizes(1)

    def grow(self, capacity: int, held: int) -> None:
        """Make room for `capacity` positions, and keep the first `held`."""
        purpose = f"one layer's KV cache of {capacity} tokens"
        # Huge pages would waste up to 2 MB in every layer.
        memory = reserve(self._sizes(capacity)[0], purpose, "use a shorter context (-c)", huge_pages=False)
        used = self._sizes(held)[0]
        memory[:used] = self._memory[:used]
        self._memory, self._attention.cache = memory, memory.ctypes.data

    def _sizes(self, positions: int) -> list[int]:
        sizes = (ctypes.c_size_t * 3)()
        self._library.rowloom_attention_sizes(ctypes.byref(self._attention), ctypes.c_int64(positions), sizes)
        return list(sizes)
