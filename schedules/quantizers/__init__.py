"""Kernels that turn float weights into the blocks of a format."""

TILE_ROWS = 16  # quantised at once, one to a lane; every interleave divides this
