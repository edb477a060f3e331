"""The memory of keys and values: pages that sequences share, and that a sliding window frees."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.memory import reserve

REWIND_MARGIN = 64  # positions that a sliding window can always go back from a step's first token
MOST_CHECKPOINTS = 2


class Page:
    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self.memory = memory
        self.address: int = memory.ctypes.data


class KvLayout:
    """What a page holds: some positions of all the layers that have one window. A window of 0 sees all."""

    def __init__(self, library: ctypes.CDLL, window: int = 0) -> None:
        self.window = window
        self.page_positions: int = library.rowloom_kv_page_positions()
        self.page_bytes = 0
        self._library = library
        self._offsets: dict[tuple[str, int, int], int] = {}

    def add_layer(self, name: str, kv_heads: int, head_size: int) -> None:
        """Make room for a layer in every page. Call it before any page exists."""
        self._offsets[name, kv_heads, head_size] = self.page_bytes
        self.page_bytes += self._library.rowloom_kv_page_size(kv_heads, head_size)

    def offset_of(self, name: str, kv_heads: int, head_size: int) -> int:
        """Where a layer's part of each page begins, for whoever reads it as heads of this shape."""
        if (name, kv_heads, head_size) not in self._offsets:
            raise RowloomError(
                f"a layer reads the KV cache of {name.rstrip('.')}, which has none with the same heads and "
                "window; the file is damaged, so download or convert it again"
            )
        return self._offsets[name, kv_heads, head_size]

    def new_page(self, positions: int) -> Page:
        """A page that is about to hold so many positions. It takes memory only where it is written."""
        # Huge pages are quicker to fill, but would take all of a page's memory at once.
        huge_pages = positions >= self.page_positions
        way_out = "use a shorter context (-c)"
        return Page(reserve(self.page_bytes, "the KV cache", way_out, huge_pages, aligned=False))

    def copy_positions(self, source: Page, to: Page, positions: int) -> None:
        for (_, kv_heads, head_size), offset in self._offsets.items():
            self._library.rowloom_kv_page_copy(
                kv_heads, head_size, source.address + offset, to.address + offset, positions
            )

    def pages_seen(self, position: int, margin: int = 0) -> range:
        """The pages that hold what a token sees before itself, at `position` or up to `margin` earlier."""
        first = max(0, position - margin - self.window + 1) if self.window else 0
        return self.pages_of(first, position)

    def pages_of(self, first: int, end: int) -> range:
        return range(first // self.page_positions, -(-end // self.page_positions))


class KvCache:
    """One sequence's pages. A page returns to the system once no sequence holds it."""

    fixed_bytes = 0

    def __init__(self, layout: KvLayout) -> None:
        self.layout = layout
        self._pages: dict[int, Page] = {}
        self._private: set[int] = set()  # pages that no fork has shared, which alone may be written
        self._checkpoints: list[int] = []
        self._table = np.zeros(0, np.uintp)
        self._address = 0
        self._ready = range(0)  # a step within these positions needs no change of pages

    @property
    def page_count(self) -> int:
        return len(self._pages)

    def prepare(self, position: int, tokens: int, continues: bool = False) -> int:
        """Get ready for a step after the positions that are held, and return the page table's address."""
        if position not in self._ready or position + tokens > self._ready.stop:
            self._ready = range(0)  # in case of an interrupt
            self._free_passed_pages(position)
            written = self.layout.pages_of(position, position + tokens)
            for index in written:
                self._make_private(index, position, position + tokens)
            self._fill_table(written.stop)
            self._ready = range(position, self._next_change(position, written.stop))
        return self._address

    def restorable(self, length: int) -> int:
        """The most positions, up to `length`, after which the sequence can go on with the pages it has."""
        while missing := [index for index in self.layout.pages_seen(length) if index not in self._pages]:
            length = missing[-1] * self.layout.page_positions
        return length

    def rewind(self, length: int) -> None:
        """Forget all but a restorable number of positions."""
        self._ready = range(0)
        self._checkpoints = [kept for kept in self._checkpoints if kept <= length]
        next_written = length // self.layout.page_positions
        self._free([index for index in self._pages if index > next_written])

    def checkpoint(self, length: int) -> None:
        """Keep `length` and the positions just before it restorable, in place of the oldest checkpoint."""
        if self.layout.window and length not in self._checkpoints:
            self._ready = range(0)
            self._checkpoints = [*self._checkpoints, length][-MOST_CHECKPOINTS:]

    def fork(self) -> "KvCache":
        """Another sequence with the same positions. Whichever of the two writes to a page copies it first."""
        self._ready = range(0)
        self._private.clear()
        other = KvCache(self.layout)
        other._pages, other._checkpoints = self._pages.copy(), self._checkpoints.copy()
        return other

    def _free(self, indices: list[int]) -> None:
        for index in indices:
            self._private.discard(index)
            del self._pages[index]

    def _free_passed_pages(self, position: int) -> None:
        first_needed = self.layout.pages_seen(position, REWIND_MARGIN).start
        pinned = {
            index for kept in self._checkpoints for index in self.layout.pages_seen(kept, REWIND_MARGIN)
        }
        self._free([index for index in self._pages if index < first_needed and index not in pinned])

    def _make_private(self, index: int, position: int, end: int) -> None:
        if index in self._private:
            return
        start = index * self.layout.page_positions
        page = self.layout.new_page(end - start)
        if position > start and index in self._pages:
            self.layout.copy_positions(self._pages[index], page, position - start)
        self._pages[index] = page
        self._private.add(index)

    def _fill_table(self, length: int) -> None:
        table = np.zeros(length, np.uintp)
        for index, page in self._pages.items():
            if index < length:
                table[index] = page.address
        self._table, self._address = table, table.ctypes.data

    def _next_change(self, position: int, table_length: int) -> int:
        """The first position that needs another page, or from which the window has passed one more."""
        layout = self.layout
        end = table_length * layout.page_positions
        if not layout.window:
            return end
        oldest = layout.pages_seen(position, REWIND_MARGIN).start
        return min(end, (oldest + 1) * layout.page_positions + layout.window - 1 + REWIND_MARGIN)
