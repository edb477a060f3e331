"""Bringing stored bits to where they are wanted in a lane, with shifts, masks and byte shuffles."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, reduce
from operator import or_, xor

from tvm import tirx

from rowloom.schedules.decode.windows import BlockMemory, Window, Word, windows_of
from rowloom.schedules.formats.notation import ZERO, Bit
from rowloom.schedules.targets.portable import Portable
from rowloom.schedules.tir.vectors import Expr, byte_pattern, constant, shift_right, view_as

Source = tuple[Window, Word]


def packed(values: Sequence[Sequence[Bit]], width: int = 8) -> tuple[Bit, ...]:
    """Values side by side in a lane, `width` bits for each."""
    return tuple(bit for value in values for bit in (*value, *[ZERO] * (width - len(value))))


class Mover:
    """Computes, for one vector of rows, lanes whose every bit is a XOR of stored bits."""

    def __init__(self, memory: BlockMemory, vector: int, primitives: Portable) -> None:
        self.memory, self.vector, self.primitives, self.let = memory, vector, primitives, memory.let
        self.sources = windows_of(memory.format)
        self.lane = cache(self._lane)
        self.test = cache(self._test)
        self._shuffled = cache(self._shuffle)
        self._known: dict[Hashable, Expr] = {}

    def once(self, key: Hashable, compute: Callable[[], Expr]) -> Expr:
        if key not in self._known:
            self._known[key] = self.let(compute())
        return self._known[key]

    def _find(self, stored: int) -> tuple[Source, int]:
        """A stored bit's word, and its position there."""
        source = self.sources[stored // 8]
        return source, 8 * source[1].index(stored // 8) + stored % 8

    def _terms(self, bits: Sequence[Bit]) -> Iterator[tuple[Source, tuple[int, ...] | None, int, int]]:
        """(word, byte shuffle, right shift, mask) for each term of the XOR."""
        groups: dict[tuple[Source, int], list[tuple[int, int]]] = defaultdict(list)
        for position, bit in enumerate(bits):
            for source, origin in map(self._find, sorted(bit)):
                groups[source, origin % 8 - position % 8].append((origin, position))
        masks: dict[tuple[Source, int], int] = defaultdict(int)
        for (source, shift), pairs in groups.items():
            byte_moves = {(position // 8, origin // 8) for origin, position in pairs}
            picks = dict(byte_moves)
            if len({origin - position for origin, position in pairs}) > 1 and len(picks) == len(byte_moves):
                yield source, tuple(picks.get(j, j) for j in range(4)), shift, sum(1 << at for _, at in pairs)
            else:
                for origin, position in pairs:
                    masks[source, origin - position] |= 1 << position
        yield from ((source, None, shift, mask) for (source, shift), mask in masks.items())

    def cost(self, bits: Sequence[Bit]) -> int:
        return len(list(self._terms(bits)))

    def _shuffle(self, origin: Source | tuple[Bit, ...], picks: tuple[int, ...] | None) -> Expr:
        """A stored word or a computed lane, with its bytes rearranged."""
        word = self.memory.word(*origin, self.vector) if isinstance(origin[0], Window) else self.lane(origin)
        return (
            word if picks in (None, (0, 1, 2, 3)) else self.let(self.primitives.shuffle_in_lanes(word, picks))
        )

    def _lane(self, bits: tuple[Bit, ...], clean: bool = True) -> Expr:
        """The bits as int32 lanes. Unless `clean`, bits that should be zero may be anything."""
        terms = list(self._terms(bits))
        if not terms:
            return constant(0, "int32", self.primitives.lanes)
        values = [self._shifted(self._shuffled(source, picks), *move) for source, picks, *move in terms]
        if clean or len(terms) > 1:
            values = [
                v if t[3] == 0xFFFFFFFF else v & constant(t[3]) for v, t in zip(values, terms, strict=True)
            ]
        return self.let(reduce(xor if any(len(bit) > 1 for bit in bits) else or_, values))

    def _shifted(self, word: Expr, shift: int, mask: int) -> Expr:
        """`shift_right`, of which only the bits in `mask` are needed."""
        origins = [position % 8 + shift for position in range(32) if mask >> position & 1]
        if shift and all(0 <= origin < 8 for origin in origins):
            return self.primitives.shift_within_bytes(word, shift)
        return shift_right(word, shift)

    def _test(self, flags: tuple[Bit, ...], among: tuple[Bit, ...] = ()) -> Expr:
        """A condition for each byte of a lane. Flags that need computing are computed with all of `among`."""
        found = [self._find(stored) for flag in flags for stored in flag]
        origin: Source | tuple[Bit, ...]
        if all(len(flag) == 1 for flag in among or flags) and len({source for source, _ in found}) == 1:
            origin, positions = found[0][0], [position for _, position in found]
        else:
            origin = among or packed([[flag] for flag in flags])
            positions = [origin.index(flag) for flag in flags]
        spread = view_as("uint8", self._shuffled(origin, tuple(position // 8 for position in positions)))
        mask = byte_pattern(bytes(1 << position % 8 for position in positions), 4 * self.primitives.lanes)
        return tirx.NE(self.let(spread & mask), constant(0, "uint8", 4 * self.primitives.lanes))

    def halves(self, bits: tuple[Bit, ...]) -> Expr:
        """Sixteen bits as uint16 lanes."""
        if bits[0]:
            byte = min(bits[0]) // 8
            window, _ = self.sources[byte]
            whole_bytes = bits == tuple(frozenset([8 * byte + i]) for i in range(16))
            if whole_bytes and not window.transposed and self.sources[byte + 1][0] == window:
                return view_as("uint16", self.memory.bytes_of_rows(window, (byte, byte + 1), self.vector))
        return self.lane(bits, not all(bits)).astype(f"uint16x{self.primitives.lanes}")
