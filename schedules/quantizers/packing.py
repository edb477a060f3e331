"""How a row's quantities make up the bytes of a block, worked out from the format's description."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from rowloom.schedules.formats import Format
from rowloom.schedules.quantizers import Unquantizable

WORD_BYTES = 4

Source = tuple[str, int, int]  # a quantity, the first column that it serves, and one of its bits
Equation = tuple[frozenset[int], frozenset[Source]]  # both sides have the same XOR


@dataclass
class Word:
    """Up to four consecutive bytes of one row. They are the XOR of `(quantity & mask) << shift`."""

    offset: int  # of row 0's, from the block's start; negative in the header
    row_step: int  # bytes from one row's to the next one's
    size: int = 0
    # The mask for each (quantity, column, shift). A negative shift goes right.
    masks: dict[tuple[str, int, int], int] = field(default_factory=lambda: defaultdict(int))


def packed_words(format: Format, spans: Mapping[str, int]) -> list[Word]:
    """`spans` gives the columns of a block for which each quantity has one value. Padding is in no word."""
    sources, steps = _sources(format, spans), _row_steps(format)
    words: list[Word] = []
    for byte, step in sorted(steps.items()):
        last = words[-1] if words else None
        continues = last and (last.offset + last.size, last.row_step) == (byte, step) and byte != 0
        if not last or not continues or last.size == WORD_BYTES:
            words.append(Word(byte, step))
        word = words[-1]
        for position in range(8):
            for quantity, column, bit in sorted(sources.get(8 * byte + position, ())):
                word.masks[quantity, column, 8 * word.size + position - bit] |= 1 << bit
        word.size += 1
    return words


def _row_steps(format: Format) -> dict[int, int]:
    """For each byte that row 0 uses."""
    steps: dict[int, int] = {}
    for quantity in format.places:
        for column in range(format.columns):
            first, second = (format.locate(quantity, column, row % format.rows).bits for row in (0, 1))
            for here, there in zip(first, second, strict=True):
                steps |= {a // 8: (b - a) // 8 for a, b in zip(sorted(here), sorted(there), strict=True)}
    used = {byte + row * step for byte, step in steps.items() for row in range(format.rows)}
    if len(used) < format.rows * len(steps):
        raise Unquantizable("two of its rows share a byte")
    return steps


def _sources(format: Format, spans: Mapping[str, int]) -> dict[int, frozenset[Source]]:
    """What each stored bit of row 0 is the XOR of. Unless a place has XORs, that is one bit of a quantity."""
    equations: dict[Equation, None] = {}
    for quantity, span in spans.items():
        for column in range(format.columns):
            for position, bit in enumerate(format.locate(quantity, column).bits):
                if bit:
                    equations[bit, frozenset([(quantity, column - column % span, position)])] = None

    by_highest: dict[int, Equation] = {}  # Gaussian elimination
    for stored, sources in equations:
        while stored and max(stored) in by_highest:
            other_stored, other_sources = by_highest[max(stored)]
            stored, sources = stored ^ other_stored, sources ^ other_sources
        if stored:
            by_highest[max(stored)] = stored, sources
        elif sources:
            raise Unquantizable("some bits of its codes follow from the others")

    solved: dict[int, frozenset[Source]] = {}
    for highest, (stored, sources) in sorted(by_highest.items()):
        for lower in stored - {highest}:
            sources ^= solved.get(lower, frozenset())
        solved[highest] = sources
    return solved
