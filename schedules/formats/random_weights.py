"""Random bytes that are valid weights, for timing and checking kernels."""

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats.description import Format

# The top bits of an exponent, as (the highest one's position, values), that keep a number near 1/16.
_EXPONENTS = {"f16": (14, "010"), "bf16": (14, "01111"), "f32": (30, "01111"), "e8": (7, "01111")}


def random_weights(format: Format, rows: int, cols: int, generator: np.random.Generator) -> NDArray[np.uint8]:
    """Every code and sign occurs, and every floating-point field is finite and moderate."""
    fixed = np.zeros((2, format.header_bytes + format.block_bytes), np.uint8)  # which bits, and their values
    for quantity in format.places:
        if (kind := format.locate(quantity, 0).kind) not in _EXPONENTS:
            continue
        top, values = _EXPONENTS[kind]
        columns = range(1 if format.scheme.code else format.columns)
        for place in (
            format.locate(quantity, column, row) for row in range(format.rows) for column in columns
        ):
            for position, value in enumerate(values):
                byte, bit = divmod(min(place.bits[top - position]), 8)
                fixed[:, format.header_bytes + byte] |= np.array([1, int(value)], np.uint8) << bit
    header, block = np.split(fixed, [format.header_bytes], axis=1)
    size = format.header_bytes + cols * format.block_bytes // format.columns
    mask, value = np.hstack([header, np.tile(block, -(-cols // format.columns))])[:, :size]
    data = generator.integers(0, 256, (rows // format.rows, size), np.uint8)
    return np.ravel(data & ~mask | value)
