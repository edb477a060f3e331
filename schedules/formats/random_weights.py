"""Random bytes that are valid weights, for timing and checking kernels."""

import numpy as np
from numpy.typing import NDArray

from rowloom.schedules.formats.description import SHORTEST_RUN, Format
from rowloom.schedules.formats.notation import Bits

# The top bits of an exponent, as (the highest one's position, values), that keep a number moderate.
_EXPONENTS = {
    "f16": (14, "010"),
    "bf16": (14, "01111"),
    "f32": (30, "01111"),
    "e8": (7, "01111"),
    "e4m3": (6, "0"),
    "ue4m3": (7, "00"),
}


def float_places(format: Format) -> list[Bits]:
    """Every floating-point number of a group's header and of its block."""
    step = SHORTEST_RUN if format.scheme.code else 1
    return [
        format.locate(quantity, column, row)
        for quantity in format.places
        if format.locate(quantity, 0).is_float
        for row in range(format.rows)
        for column in range(0, format.columns, step)
    ]


def random_weights(format: Format, rows: int, cols: int, generator: np.random.Generator) -> NDArray[np.uint8]:
    """Every code and sign occurs, and every floating-point field is finite and moderate."""
    fixed = np.zeros((2, format.header_bytes + format.block_bytes), np.uint8)  # which bits, and their values
    for place in set(float_places(format)):
        top, values = _EXPONENTS[place.kind]
        for position, value in enumerate(values):
            for stored in place.bits[top - position]:
                byte, bit = divmod(stored, 8)
                fixed[:, format.header_bytes + byte] |= np.array([1, int(value)], np.uint8) << bit
    header, block = np.split(fixed, [format.header_bytes], axis=1)
    size = format.header_bytes + cols * format.block_bytes // format.columns
    mask, value = np.hstack([header, np.tile(block, -(-cols // format.columns))])[:, :size]
    data = generator.integers(0, 256, (rows // format.rows, size), np.uint8)
    return np.ravel(data & ~mask | value)
