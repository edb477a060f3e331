"""Memory that takes no room until it is written."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError

CACHE_LINE = 64
HUGE_PAGE = 2 << 20


def reserve(
    size: int, purpose: str, way_out: str, huge_pages: bool = True, aligned: bool = True
) -> NDArray[np.uint8]:
    """Page-aligned zeros, which return to the system with their last view.

    If `aligned`, they start on a huge page. Otherwise they never take more memory than their size.
    """
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE * aligned, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise RowloomError(f"cannot reserve {size / 1e9:.1f} GB for {purpose}; {way_out}") from None
    with contextlib.suppress(AttributeError, OSError):  # a system without transparent huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size] if aligned else memory
