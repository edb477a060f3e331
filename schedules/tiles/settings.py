"""The parameters of the schedules, and their defaults. They change speed only within the accuracy rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rowloom.schedules.formats import Format
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.division import WorkDivision
from rowloom.schedules.tiles.operands import (
    OperandLayout,
    exact_operands,
    memory_streams,
    requantized_operands,
    winograd_operands,
)

MOST_TILE_TOKENS = 12
# Matrices have tiles of their own by their columns: up to so many.
SHAPE_CLASSES = {"short": 2047, "long": 1 << 30}


@dataclass(frozen=True)
class Hardware:
    """What the default tiles follow, beside a target's registers."""

    l2_bytes: int = 1 << 20
    spare_adders: bool = False  # vectors are added on pipes that do not multiply, as on AMD's CPUs


@dataclass(frozen=True)
class AttentionTiles:
    """C reads these as `kernels->tiles`."""

    attention_rows: int  # queries in a register tile
    attention_vectors: int  # its width: a power of two
    attention_tiles: int  # tiles in a group, which goes through a page while the CPU's cache holds it
    attention_page: int  # positions in a page of the KV cache, within the bounds in attention_sizes.py


@dataclass(frozen=True)
class MatmulTiles:
    """For one format's products."""

    # Many tokens: rows are decoded into a panel, and a register tile runs over it.
    requantized: bool  # whether the panel follows `requantized_operands`
    winograd_steps: int  # else, if not zero, it follows `winograd_operands`
    tile_tokens: int
    tile_vectors: int
    unroll: int  # steps in one turn of the inner loop, where no scale ends it first
    panel_columns: int
    token_block: int
    # Few tokens: rows are decoded in registers as they stream in.
    streams: int  # row tiles side by side in the unrolled kernels: a power of two
    batch_streams: int  # the same in the kernel that loops over tokens
    prefetch_bytes: int  # how far ahead to prefetch in each stream
    batch_prefetch_bytes: int  # the same for `batch_streams`
    layout: str = ""  # what a stored format is repacked to at load, if not the target's choice


@dataclass(frozen=True)
class TileSettings:
    """The tiles of a build for one target: those that were tuned, and what the others follow from."""

    hardware: Hardware = Hardware()
    attention: AttentionTiles | None = None
    matmul: Mapping[tuple[str, str], MatmulTiles] = field(default_factory=dict)  # by format and shape class
    division: WorkDivision = field(default_factory=WorkDivision)

    def attention_tiles(self, target: Target) -> AttentionTiles:
        return self.attention or default_attention_tiles(target)

    def matmul_tiles(self, target: Target, format: Format, shape_class: str) -> MatmulTiles:
        return self.matmul.get((format.name, shape_class)) or default_matmul_tiles(
            target, format, self.hardware
        )


def shape_class(cols: int) -> str:
    return next(name for name, most in SHAPE_CLASSES.items() if cols <= most)


def panel_operands(target: Target, format: Format, tiles: MatmulTiles) -> OperandLayout:
    variant = (
        requantized_operands(target, format)
        if tiles.requantized
        else winograd_operands(target, format, tiles.winograd_steps)
    )
    operands = variant or exact_operands(target, format)
    return replace(operands, largest=None, zipped=True) if target.zips and operands.integer else operands


def unrolled_token_counts(target: Target, format: Format) -> tuple[int, ...]:
    """The counts of few tokens that get a kernel of their own, which keeps their sums in registers.

    That gains a tenth over the loop where memory is the bound, but each kernel takes time to build. So only
    the layouts that models are loaded in have several, and only if decoding is not what takes the time.
    """
    bits = 8 * format.block_bytes / (format.rows * format.columns)
    if format.rows < target.memory_rows or bits < 4 or not target.architecture:
        return (1,)
    fitting = target.registers // 4 // (target.row_tile(format.rows) // target.lanes)
    # From 4 tokens on, x86 gains more from the loop's two vectors, which share each broadcast.
    return tuple(range(1, min(fitting, 4 if target.architecture == "aarch64" else 3) + 1))


def unrolled_streams(target: Target, format: Format, tiles: MatmulTiles, tokens: int) -> int:
    """Row tiles side by side in such a kernel. Its sums get a quarter of the registers."""
    vectors = target.row_tile(format.rows) // target.lanes
    fitting = [n for n in (1, 2, 4, 8) if 4 * tokens * n * vectors <= target.registers]
    return tiles.streams if tokens == 1 else min(tiles.streams, max(fitting))


def default_streams(target: Target, format: Format) -> tuple[int, int]:
    """`streams` and `batch_streams`. Vectors share the loads of activations, but each takes registers."""
    if format.rows < min(target.lanes, 8):  # shuffling rows into a vector takes registers too
        return 1, 1
    if not format.scheme.code:
        single, batch = {16: 2, 8: 4, 4: 4}[target.lanes], 2
    else:
        # On x86 one vector is faster for one token. With 16 registers, the loop holds two only of short runs.
        single = 4 if target.lanes == 4 else 1
        batch = 2 if target.registers == 32 or (target.lanes == 8 and format.scale_run <= 16) else 1
    vectors = target.row_tile(format.rows) // target.lanes
    return max(1, single // vectors), max(1, batch // vectors)


def default_attention_tiles(target: Target) -> AttentionTiles:
    # NEON splits each vector of codes in two, and so has fewer registers left for totals.
    rows, vectors = (4, 4) if target.architecture == "aarch64" else (6, target.registers // 8)
    return AttentionTiles(rows, vectors, attention_tiles=48 // rows, attention_page=256)


def default_matmul_tiles(target: Target, format: Format, hardware: Hardware) -> MatmulTiles:
    exact = exact_operands(target, format)
    narrow = target.narrow_codes_are_faster and (exact.largest or 255) < 64
    # A bias costs the paired kernel more than a scale for 128 columns costs the requantized one.
    paired = (
        hardware.spare_adders
        and target.lanes == 16
        and not (exact.biased and format.scheme.coarsest_run > 64)
    )
    winograd_steps = 3 if paired and winograd_operands(target, format, 3) else 0
    requantized = requantized_operands(target, format) is not None and not narrow and not winograd_steps
    streams, batch_streams = default_streams(target, format)
    distance = 8192 if memory_streams(format, streams * target.row_tile(format.rows)) <= 2 else 4096
    tiles = MatmulTiles(
        requantized=requantized,
        winograd_steps=winograd_steps,
        tile_tokens=0,
        tile_vectors=0,
        unroll=8 if target.registers == 32 else 4,
        panel_columns=(1024 if hardware.l2_bytes >= 1 << 19 else 512) * exact.depth,
        token_block=512 if hardware.l2_bytes >= 1 << 19 else 256,
        streams=streams,
        batch_streams=batch_streams,
        prefetch_bytes=distance,
        batch_prefetch_bytes=distance,
    )
    return with_register_tile(target, format, tiles)


def with_register_tile(target: Target, format: Format, tiles: MatmulTiles) -> MatmulTiles:
    """The same with the register tile that suits their operand layout."""
    operands = panel_operands(target, format, tiles)
    vectors = max(target.row_tile(format.rows) // target.lanes, target.registers // 8)
    accumulators = target.registers * 3 // 4
    if operands.integer and target.lanes == 16:
        vectors, accumulators = 2, 10 if operands.winograd_steps else 12  # a float beside each integer
    elif target.architecture == "aarch64":
        if operands.integer and not operands.long and format.rows <= 2 * target.lanes:
            vectors, accumulators = 2, 12  # a float beside each integer
    elif operands.integer and (target.narrow_codes_are_faster or target.lanes == 4):
        accumulators = target.registers // 2  # the byte product needs temporaries
    return replace(tiles, tile_tokens=accumulators // vectors, tile_vectors=vectors)
