"""The parameters of the schedules, and their defaults. They change speed only within the accuracy rule."""

from dataclasses import dataclass

from rowloom.schedules.formats import Format
from rowloom.schedules.recipes import Recipe, exact_recipe, paired_recipe, rounded_recipe
from rowloom.schedules.targets import Target

MOST_TILE_TOKENS = 12
MEMORY_STREAMS = 4  # a core reads a quarter faster from this many places at once than from one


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
    streams: int  # row tiles side by side, as far as the registers allow: a power of two
    prefetch_bytes: int  # how much further to fetch than the rows after those in work
    keep_layout: bool  # do not repack at load


def panel_recipe(target: Target, format: Format, rounded: bool, pairs: int) -> Recipe:
    variant = rounded_recipe(target, format) if rounded else paired_recipe(target, format, pairs)
    return variant or exact_recipe(target, format)


def stream_tiles(target: Target, format: Format, streams: int) -> list[tuple[int, int]]:
    """The (tokens, rows) of each streaming kernel. Totals get half the registers, and decoding the rest."""
    row_tile = target.row_tile(format.rows)
    totals = (
        row_tile // target.lanes * (1 + exact_recipe(target, format).integer)
    )  # a float beside each integer
    tiles = []
    for tokens in (1, 2, 4, 8):
        fitting = target.registers // (2 * tokens * totals)
        if fitting or tokens <= 2:
            tiles.append((tokens, row_tile * max(1, min(streams, fitting))))
    return tiles


def default_matmul_tiles(target: Target, format: Format, spare_adders: bool = False) -> MatmulTiles:
    """`spare_adders` says that the CPU adds vectors on pipes that do not multiply, as AMD's do."""
    exact, row_tile = exact_recipe(target, format), target.row_tile(format.rows)
    narrow = target.narrow_codes_are_faster and (exact.largest or 255) < 64
    paired = spare_adders and target.lanes == 16 and format.scheme.coarsest_run < 128
    pairs = 2 if paired and paired_recipe(target, format, 2) else 0
    rounded = rounded_recipe(target, format) is not None and not narrow and not pairs
    recipe = panel_recipe(target, format, rounded, pairs)
    vectors = max(row_tile // target.lanes, target.registers // 8)
    accumulators = target.registers * 3 // 4
    if recipe.integer and not recipe.long and target.lanes == 16:
        vectors, accumulators = 2, 10 if pairs else 12  # a float beside each integer
    elif recipe.integer and (target.narrow_codes_are_faster or target.lanes == 4):
        accumulators = target.registers // 2  # the byte product needs temporaries
    return MatmulTiles(
        rounded=rounded,
        pairs=pairs,
        tile_tokens=accumulators // vectors,
        tile_vectors=vectors,
        panel_columns=512 * recipe.depth,
        token_block=512,
        panel_from=17 if recipe != exact else 9,
        streams=max(1, MEMORY_STREAMS * format.rows // row_tile),
        prefetch_bytes=0,
        keep_layout=False,
    )
