"""Moving between stored bytes and words: vectors that hold up to four bytes of each row."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from tvm import tirx

from rowloom.schedules.formats import Format
from rowloom.schedules.tir.vectors import Expr, Let, concatenate, lanes_of, shuffle, view_as

Word = tuple[int, ...]  # byte offsets in a block, for row 0
SEGMENT = 16  # bytes within which every target shuffles cheaply

T = TypeVar("T")


@dataclass(frozen=True)
class Window:
    """Consecutive bytes of a block, which hold some words of all its rows."""

    start: int
    size: int
    words: tuple[Word, ...]
    row_step: int = 0
    transposed: bool = False  # it belongs to one row, and is turned into words together with other rows'


@cache
def windows_of(format: Format) -> dict[int, tuple[Window, Word]]:
    """For each byte of row 0 that the format uses, the window and the word to read it from."""
    used = {
        stored // 8
        for quantity in format.places
        for column in range(format.columns)
        for bit in format.locate(quantity, column).bits
        for stored in bit
    }
    found: dict[int, tuple[Window, Word]] = {}
    for field in format.fields.values():
        wanted = sorted(used.intersection(field.offsets))
        if found.keys() >= set(wanted):
            continue
        if format.rows > 1 or field.offset < 0:
            windows = _spans(wanted, format.rows, _row_step(format, set(wanted)))
        elif format.block_bytes < SEGMENT:
            windows = _short_segments(format)
        else:
            windows = _segments(wanted, format.block_bytes)
        # A small field may ride along in its neighbour's segment. A large one needs aligned words.
        riders = {byte for other in format.fields.values() if other.size < SEGMENT for byte in other.offsets}
        for window in windows:
            for word in window.words:
                found |= {b: (window, word) for b in word if b in wanted or (b in riders and b not in found)}
    return found


def _fours(items: Sequence[T]) -> list[tuple[T, ...]]:
    return [tuple(items[first : first + 4]) for first in range(0, len(items), 4)]


def _segments(wanted: Sequence[int], block_bytes: int) -> list[Window]:
    """Whole segments that cover the wanted bytes. The last moves back rather than pass the block's end."""
    starts: list[int] = []
    for byte in wanted:
        if not starts or byte >= starts[-1] + SEGMENT:
            starts.append(min(byte, block_bytes - SEGMENT))
    return [Window(s, SEGMENT, tuple(_fours(range(s, s + SEGMENT))), transposed=True) for s in starts]


def _short_segments(format: Format) -> list[Window]:
    """For a block that is shorter than a segment. Each field begins a word, as loading spreads the bytes."""
    words = [word for field in format.fields.values() if field.offset >= 0 for word in _fours(field.offsets)]
    return [Window(some[0][0], sum(map(len, some)), some, transposed=True) for some in _fours(words)]


def _spans(wanted: Sequence[int], rows: int, row_step: int) -> list[Window]:
    windows: list[Window] = []
    for word in _fours(wanted):
        start, words = word[0], (word,)
        if windows and start < windows[-1].start + windows[-1].size:
            start, words = windows[-1].start, (*windows.pop().words, word)  # type: ignore[assignment]
        windows.append(Window(start, word[-1] + 1 + (rows - 1) * row_step - start, words, row_step))
    return windows


def _row_step(format: Format, wanted: Container[int]) -> int:
    """How far row 1's bytes of a field lie from row 0's."""
    for column in range(format.columns if format.rows > 1 else 0):
        for quantity in format.places:
            for first, second in zip(
                *(format.locate(quantity, column, row).bits for row in (0, 1)), strict=True
            ):
                if first and min(first) // 8 in wanted:
                    return int(min(second) - min(first)) // 8
    return 0


def _padded(items: Sequence[T]) -> Sequence[T]:
    """Four items, of which those that were missing repeat the others."""
    return (*items, *items, *items, *items)[:4]


def _picked(source: Expr, picks: Sequence[int]) -> Expr:
    if list(picks) == list(range(lanes_of(source))):
        return source
    return shuffle([source] * -(-len(picks) // lanes_of(source)), picks)  # a shuffle cannot add lanes


def transpose(let: Let, vectors: Sequence[Expr]) -> list[Expr]:
    """Transpose the 4 x 4 words in each 16-byte segment of four vectors."""
    lanes = lanes_of(vectors[0])

    def mix(first: Expr, second: Expr, picks: Sequence[int]) -> Expr:
        indices = [base + pick % 4 + pick // 4 * lanes for base in range(0, lanes, 4) for pick in picks]
        return let(shuffle([first, second], indices))

    low, high = (
        [mix(vectors[i], vectors[i + 1], picks) for i in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))
    )
    return [mix(pair[0], pair[1], picks) for pair in (low, high) for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


class BlockMemory:
    """One block of each of some consecutive groups of rows.

    `address(group, in_header)` gives a byte buffer and the index of the block's first byte in it, or of the
    byte after the group's header.
    """

    def __init__(
        self, format: Format, lanes: int, let: Let, address: Callable[[int, bool], tuple[Any, Expr]]
    ):
        self.format, self.lanes, self.let = format, lanes, let
        self.address = cache(address)
        self.word = cache(self._word)
        self._loaded = cache(self._load)
        self._transposed = cache(self._transpose)

    def _place(self, window: Window, group: int) -> tuple[Any, Expr]:
        buffer, block = self.address(group, window.start < 0)
        first = block + window.start
        return buffer, tirx.Ramp(first, tirx.const(1, "int64"), window.size) if window.size > 1 else first

    def _load(self, window: Window, groups: range) -> Expr:
        places = (self._place(window, group) for group in groups)
        return self.let(concatenate([buffer[index] for buffer, index in places]))

    def _transpose(self, window: Window, vector: int) -> list[Expr]:
        rows = range(vector * self.lanes, (vector + 1) * self.lanes)
        segment = [offset - window.start for word in _padded(window.words) for offset in _padded(word)]
        picks = [row * window.size + offset for row in range(self.lanes // 4) for offset in segment]
        quarters = [_picked(self._loaded(window, rows[i::4]), picks) for i in range(4)]
        return transpose(self.let, [self.let(view_as("int32", quarter)) for quarter in quarters])

    def bytes_of_rows(self, window: Window, offsets: Sequence[int], vector: int) -> Expr:
        """The bytes at row 0's `offsets`, for one row after another. Not for a transposed window."""
        size, first = self.format.rows, vector * self.lanes
        groups = range(first // size, (first + self.lanes - 1) // size + 1)
        picks = [
            (row // size - groups.start) * window.size + offset - window.start + row % size * window.row_step
            for row in range(first, first + self.lanes)
            for offset in offsets
        ]
        if size > 2 * self.lanes and picks == list(range(picks[0], picks[0] + 4 * self.lanes)):
            # Only this vector's part, so that the others' do not wait in registers.
            return self._loaded(Window(window.start + picks[0], len(picks), ()), groups)
        return _picked(self._loaded(window, groups), picks)

    def _word(self, window: Window, word: Word, vector: int) -> Expr:
        if window.transposed:
            return self._transposed(window, vector)[window.words.index(word)]
        return self.let(view_as("int32", self.bytes_of_rows(window, _padded(word), vector)))

    def stores(self, window: Window, vectors: Sequence[Sequence[Expr]]) -> Iterator[Any]:
        """Write a window, given its words for each vector of rows."""
        contents = self._untransposed(window, vectors) if window.transposed else self._merged(window, vectors)
        # Groups past the matrix's end land on its last group, which must therefore be written after them.
        for group, value in reversed(list(enumerate(contents))):
            buffer, index = self._place(window, group)
            yield tirx.BufferStore(buffer, value, [index])

    def _untransposed(self, window: Window, vectors: Sequence[Sequence[Expr]]) -> Iterator[Expr]:
        """A transposed window's bytes, for each row."""
        segment = [4 * index + j for index, word in enumerate(window.words) for j in range(len(word))]
        for words in vectors:
            quarters = transpose(self.let, _padded(words))
            for lane in range(self.lanes):
                own = shuffle([quarters[lane % 4]], range(lane & -4, (lane & -4) + 4))
                yield _picked(view_as("uint8", own), segment)

    def _merged(self, window: Window, vectors: Sequence[Sequence[Expr]]) -> Iterator[Expr]:
        """Any other window's bytes, for each group."""
        rows, offsets = self.format.rows, range(window.start, window.start + window.size)
        joined = self.let(concatenate([view_as("uint8", word) for words in vectors for word in words]))
        for group in range(len(vectors) * self.lanes // rows):
            sources = dict.fromkeys(offsets, 0)  # bytes that the format does not use may get anything
            for row in range(rows):
                vector, lane = divmod(group * rows + row, self.lanes)
                for index, word in enumerate(window.words):
                    first = 4 * ((vector * len(window.words) + index) * self.lanes + lane)
                    sources |= {offset + row * window.row_step: first + j for j, offset in enumerate(word)}
            yield shuffle([joined], list(sources.values()))


def addresses(
    format: Format, let: Let, pointers: Sequence[Expr], stride: Expr, groups: Expr, block: Expr
) -> Any:
    """An `address` for `BlockMemory`, from pointers to the first group's blocks and to its header.

    Groups past the last of `groups` repeat it, so that no byte outside a matrix is touched.
    """
    buffers = [
        tirx.decl_buffer((tirx.const(1 << 62, "int64"),), "uint8", data_alignment=1, layout=None)
        for _ in pointers
    ]
    declarations = [
        tirx.DeclBuffer(buffer, data=data) for buffer, data in zip(buffers, pointers, strict=True)
    ]

    def address(group: int, in_header: bool) -> tuple[Any, Expr]:
        start = tirx.min(groups - 1, group).astype("int64") * stride if group else tirx.const(0, "int64")
        within = format.header_bytes if in_header else block.astype("int64") * format.block_bytes
        return buffers[in_header], let(start + within)

    return declarations, address
