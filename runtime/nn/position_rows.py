"""Inputs that depend only on a token's position, such as RoPE's angles."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.nn.graph import PositionTable

BLOCK = 64  # positions computed at a time: NumPy takes almost as long for one
KEPT_BLOCKS = 64  # one for each sequence of a step


class PositionRows:
    """Fills one input of a plan from its table."""

    def __init__(self, table: PositionTable, rows: NDArray[np.float32]) -> None:
        @lru_cache(KEPT_BLOCKS)
        def block(first: int, turned: bool) -> NDArray[np.float32]:
            return table(np.arange(first, first + BLOCK, dtype=np.float64), turned).astype(np.float32)

        self._block, self._rows = block, rows

    def fill(self, row: int, position: int, count: int, turned: bool) -> None:
        """Write the rows from `row` on, for `count` tokens from `position` on."""
        while count:
            skipped = position % BLOCK
            taken = min(count, BLOCK - skipped)
            self._rows[row : row + taken] = self._block(position - skipped, turned)[skipped : skipped + taken]
            row, position, count = row + taken, position + taken, count - taken
