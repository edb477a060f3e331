"""The sizes that attention's kernels, its C and the runtime agree on."""

MAX_HEAD_SIZE = 512
HEAD_PADDING = 16  # heads are padded with zeros to a multiple of this: whole vectors on every target
POSITION_BLOCK = 16  # positions that are encoded at a time: whole vectors on every target
WIDEST_STRIP = 64  # positions that a register tile covers; pages are whole multiples of it
LEAD_POSITIONS = 4  # the first positions of a page, which set its channel scales
FLOAT_TILE_ROWS = 4  # queries in a register tile that multiplies floats

# No dot product of codes leaves 32 bits. Queries, keys and a page's softmax weights have codes of a fixed
# L2 norm, so the weights add up to at most sqrt(LONGEST_PAGE) * CODE_NORM.
CODE_NORM = 32700
LARGEST_VALUE_CODE = 4095
LONGEST_PAGE = 256

# The formats that a caller's own cache may have.
CACHE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0")
