"""Random weights whose scales are as even as a trained model's, for timing kernels."""

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats.description import SHORTEST_RUN, Format, arguments
from rowloom.schedules.formats.random_weights import random_weights

SIGN_AND_EXPONENT_BITS = 9  # at most, of any float
INTEGER_TOP_BITS = (1, 0, 1)  # far from zero, whether or not a format takes half the range away


def timing_weights(format: Format, rows: int, cols: int, generator: np.random.Generator) -> NDArray[np.uint8]:
    """Like `random_weights`, with the same top bits in all scales.

    Random scales would make most blocks uneven, and products with many tokens multiply those twice.
    """
    groups = random_weights(format, rows, cols, generator).reshape(rows // format.rows, -1)
    if not format.scheme.code:
        return groups.ravel()
    sample = np.unpackbits(groups[0, : format.header_bytes + format.block_bytes], bitorder="little")
    first_bit = 8 * format.header_bytes
    fixed = np.zeros((2, sample.size), np.uint8)  # which bits, and their values
    formulas = filter(None, (format.scheme.scale, format.scheme.bias))
    for quantity in (name for formula in formulas for name in arguments(formula)):
        first = format.locate(quantity, 0)
        top = list(INTEGER_TOP_BITS)
        if first.is_float:
            top = [sample[first_bit + min(bit)] for bit in first.bits[::-1][:SIGN_AND_EXPONENT_BITS] if bit]
        for row, run in np.ndindex(format.rows, format.columns // SHORTEST_RUN):
            place = format.locate(quantity, run * SHORTEST_RUN, row)
            for bit, value in zip(filter(None, place.bits[::-1]), top, strict=False):
                fixed[:, first_bit + min(bit)] = 1, value
    header, block = np.split(np.packbits(fixed, axis=1, bitorder="little"), [format.header_bytes], axis=1)
    mask, values = np.hstack([header, np.tile(block, cols // format.columns)])
    return np.ravel(groups & ~mask | values)
