"""The values that tiles may take. Each gives right results within the accuracy rule."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import lcm
from typing import Any

from rowloom.schedules.formats import Format
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import LONGEST_PAGE, WIDEST_STRIP
from rowloom.schedules.tiles.operands import HALF_STEPS, requantized_operands, winograd_operands
from rowloom.schedules.tiles.settings import (
    MOST_TILE_TOKENS,
    AttentionTiles,
    MatmulTiles,
    panel_operands,
    with_register_tile,
)

Space = Mapping[str, Sequence[int]]  # by the name of a parameter
TILE_VECTORS, TOKEN_BLOCKS = (1, 2, 3, 4, 6), (32, 64, 128, 256, 512)
PREFETCH_DISTANCES = (1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576)
MOST_TILE_ROWS = 64
MOST_STEP_ROWS = lcm(MOST_TILE_ROWS, *TILE_VECTORS)  # whole tiles of every width


def matmul_space(target: Target, format: Format) -> Space:
    row_tile = target.row_tile(format.rows)
    return {
        "requantized": [False, True] if requantized_operands(target, format) else [False],
        "winograd_steps": range(HALF_STEPS + 1) if winograd_operands(target, format, 1) else [0],
        "tile_tokens": range(1, MOST_TILE_TOKENS + 1),
        "tile_vectors": [
            v for v in TILE_VECTORS if v * target.lanes in range(0, MOST_TILE_ROWS + 1, row_tile)
        ],
        "unroll": [2, 4, 8],
        "panel_columns": [1 << power for power in range(7, 15)],
        "token_block": TOKEN_BLOCKS,
        "streams": [n for n in (1, 2, 4, 8) if n * row_tile <= MOST_TILE_ROWS],
        "batch_streams": [n for n in (1, 2, 4) if n * row_tile <= MOST_TILE_ROWS],
        "prefetch_bytes": PREFETCH_DISTANCES,
        "batch_prefetch_bytes": PREFETCH_DISTANCES,
    }


def attention_space(target: Target) -> Space:
    return {
        "attention_rows": range(1, 13),
        "attention_vectors": [n for n in (1, 2, 4, 8) if n * target.lanes <= WIDEST_STRIP],
        "attention_tiles": [1, 2, 3, 4, 6, 8, 12, 16],
        "attention_page": [WIDEST_STRIP, 2 * WIDEST_STRIP, LONGEST_PAGE],
    }


def stream_counts(target: Target, format: Format, name: str, tiles: MatmulTiles) -> Iterator[MatmulTiles]:
    """With half and twice the `streams` or `batch_streams`, and as far ahead in all or in each of them."""
    distance_name = name.replace("streams", "prefetch_bytes")
    streams, distance = getattr(tiles, name), getattr(tiles, distance_name)
    for count in (streams // 2, streams * 2):
        if count in matmul_space(target, format)[name]:
            for new_distance in (distance, distance * streams // count):
                if new_distance in PREFETCH_DISTANCES:
                    changes: dict[str, Any] = {name: count, distance_name: new_distance}
                    yield replace(tiles, **changes)


def nearby_distances(name: str, tiles: MatmulTiles) -> Iterator[MatmulTiles]:
    """With a prefetch distance of half to twice the present one."""
    for distance in PREFETCH_DISTANCES:
        if distance / 2 <= getattr(tiles, name) <= distance * 2:
            changes: dict[str, Any] = {name: distance}
            yield replace(tiles, **changes)


def variants(target: Target, format: Format, tiles: MatmulTiles) -> Iterator[MatmulTiles]:
    """Each inner kernel, with the register tile that suits it."""
    space = matmul_space(target, format)
    for requantized, winograd_steps in product(space["requantized"], space["winograd_steps"]):
        if not (requantized and winograd_steps):
            yield with_register_tile(
                target, format, replace(tiles, requantized=bool(requantized), winograd_steps=winograd_steps)
            )


def register_tiles(target: Target, format: Format, tiles: MatmulTiles) -> Iterator[MatmulTiles]:
    """For each width, the tallest tiles that fit the registers, with and without their float sums."""
    operands = panel_operands(target, format, tiles)
    for vectors in matmul_space(target, format)["tile_vectors"]:
        free = target.registers - vectors * (1 + bool(operands.winograd_steps)) - 2
        heights = {free // vectors, free // vectors - 1}
        if operands.integer:
            heights = {free // vectors - 1, (target.registers - 1) // (2 * vectors), free // (2 * vectors)}
        for tokens in sorted({min(height, MOST_TILE_TOKENS) for height in heights}):
            if tokens > 1 and 4 * tokens * vectors >= target.registers + 8 * (vectors == 1):
                yield replace(tiles, tile_tokens=tokens, tile_vectors=vectors)


def attention_register_tiles(target: Target, tiles: AttentionTiles) -> Iterator[AttentionTiles]:
    space = attention_space(target)
    for rows, vectors in product((3, 4, 6, 8, 12), space["attention_vectors"]):
        if target.registers // 2 <= rows * vectors <= target.registers * 3 // 4:
            yield replace(tiles, attention_rows=rows, attention_vectors=vectors, attention_tiles=48 // rows)
