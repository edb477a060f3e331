"""A model's large blocks of memory."""

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.memory import zeroed_pages

CACHE_LINE = 64


def reserve(size: int, purpose: str, way_out: str, huge_pages: bool = True) -> NDArray[np.uint8]:
    """`zeroed_pages`, with an error that says what the memory was for."""
    try:
        return zeroed_pages(size, huge_pages)
    except (OSError, OverflowError):
        raise RowloomError(f"cannot reserve {size / 1e9:.1f} GB for {purpose}; {way_out}") from None
