"""The parameters of the schedules, and their defaults. They change speed only within the accuracy rule."""

from dataclasses import dataclass

from rowloom.schedules.formats import Format
from rowloom.schedules.recipes import Recipe, exact_recipe, paired_recipe, rounded_recipe
from rowloom.schedules.targets import Target

MOST_TILE_TOKENS = 12


@dataclass(frozen=True)
class Tiles:
    """For the operators that involve no weights. C reads these as `kernels->tiles`."""

    attention_rows: int  # queries in a register tile
    attention_vectors: int  # its width: a power of two
    attention_tiles: int  # tiles that go through a page of the cache while it is near
    attention_page: int  # positions: a multiple of the tile's width, and at most 256, or sums could overflow


def default_tiles(target: Target) -> Tiles:
    # NEON splits each vector of codes in two, and so has fewer registers left for totals.
    rows, vectors = (4, 4) if target.architecture == "aarch64" else (6, target.registers // 8)
    return Tiles(
        attention_rows=rows, attention_vectors=vectors, attention_tiles=48 // rows, attention_page=256
    )


@dataclass(frozen=True)
class MatmulTiles:
    """For one format's products."""

    # Many tokens: rows are decoded into a panel, and a register tile runs over it.
    rounded: bool  # whether the panel follows `rounded_recipe`
    pairs: int  # else, if not zero, it follows `paired_recipe`
    tile_tokens: int
    tile_vectors: int
    panel_columns: int
    token_block: int
    panel_from: int  # the token count at which the panel takes over
    # Few tokens: rows are decoded in registers as they stream in.
    streams: int  # row tiles side by side, for one token
    prefetch_bytes: int  # how far past the rows in work to fetch
    keep_layout: bool  # do not repack at load


def panel_recipe(target: Target, format: Format, rounded: bool, pairs: int) -> Recipe:
    variant = rounded_recipe(target, format) if rounded else paired_recipe(target, format, pairs)
    return variant or exact_recipe(target, format)


def stream_widths(target: Target, format: Format) -> list[int]:
    """The token counts that have a streaming kernel: each token keeps two accumulators per vector."""
    vectors = target.row_tile(format.rows) // target.lanes
    return [tokens for tokens in (1, 2, 4, 8) if 4 * tokens * vectors <= target.registers or tokens <= 2]


def default_matmul_tiles(target: Target, format: Format) -> MatmulTiles:
    exact = exact_recipe(target, format)
    narrow = target.narrow_codes_are_faster and (exact.largest or 255) < 64
    rounded = rounded_recipe(target, format) is not None and not narrow
    recipe = panel_recipe(target, format, rounded, 0)
    vectors = max(target.row_tile(format.rows) // target.lanes, 4 if target.registers == 32 else 2)
    accumulators = target.registers * 3 // 4
    if recipe.integer and not recipe.long and target.lanes == 16:
        vectors, accumulators = 2, 12  # a float beside each integer
    elif recipe.integer and (target.narrow_codes_are_faster or target.lanes == 4):
        accumulators = target.registers // 2  # the byte product needs temporaries
    return MatmulTiles(
        rounded=rounded,
        pairs=0,
        tile_tokens=accumulators // vectors,
        tile_vectors=vectors,
        panel_columns=512 * recipe.depth,
        token_block=512,
        panel_from=17 if rounded else 9,
        streams=1,
        prefetch_bytes=4096,
        keep_layout=False,
    )
