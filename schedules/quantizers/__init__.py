"""Kernels that turn float weights into the blocks of a format. `structure` and `packing` need no TVM."""

TILE_ROWS = 16  # quantised at once, one to a lane; every interleave divides this
# For each column that is searched at once: a block's, or a whole row's if the format has a header.
SCRATCH_BYTES = 4096


class Unquantizable(ValueError):
    """Why no quantiser follows from a format's description."""
