"""What a library holds for one target: the units to compile, and the C table that points at them."""

from dataclasses import asdict
from typing import Any

from rowloom.codegen.library.layouts import faster_layouts, repackings, with_layouts
from rowloom.codegen.library.machine import Platform
from rowloom.codegen.library.units import Unit
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.quantizer import DRAFT_FORMAT
from rowloom.schedules.formats import FORMATS, Format
from rowloom.schedules.operators.catalog import executor_declarations, per_token_generators
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.division import FEW_TOKENS
from rowloom.schedules.tiles.operands import (
    OperandLayout,
    exact_operands,
    memory_streams,
    panel_fetch_lines,
    requantized_operands,
    zero_code,
)
from rowloom.schedules.tiles.settings import (
    SHAPE_CLASSES,
    MatmulTiles,
    TileSettings,
    panel_operands,
    unrolled_streams,
    unrolled_token_counts,
)


class Contents:
    def __init__(
        self, target: Target, platform: Platform, formats: list[str], settings: TileSettings
    ) -> None:
        self.target, self.platform, self.settings = target, platform, settings
        self.units: list[Unit] = []
        tuned = [tiles.layout for (name, _), tiles in settings.matmul.items() if name in formats]
        layouts = with_layouts(target, [*formats, *filter(None, tuned)])
        self.tiles = settings.attention_tiles(target)
        self.matmul_tiles = {
            name: {shape: settings.matmul_tiles(target, FORMATS[name], shape) for shape in SHAPE_CLASSES}
            for name in layouts
        }
        self.operator_units = [
            self._unit("operators.vector:operator_kernels"),
            *map(self._unit, per_token_generators()),
            self._unit("recurrent.kernels:recurrent_kernels"),
            self._unit("attention.kernels:attention_kernels", self.tiles),
        ]
        self.formats = [
            self._format(FORMATS[name], tiles, most_columns)
            for name, classes in self.matmul_tiles.items()
            # Classes with the same tiles share an entry.
            for tiles, most_columns in {classes[shape]: most for shape, most in SHAPE_CLASSES.items()}.items()
        ]
        self.repackers = [self._repacker(*way) for way in repackings(layouts)]
        self.draft_quantizer = "NULL"
        if DRAFT_FORMAT in formats:
            unit = self._unit("quantizers.kernel:quantizer", "F32", DRAFT_FORMAT, False)
            self.draft_quantizer = unit.symbol("quantize")

    def operators(self) -> dict[str, str]:
        """The C parameters of each operator. Like `table`, it needs the units compiled."""
        return {
            name: parameters for unit in self.operator_units for name, parameters in unit.signatures.items()
        }

    def executor(self) -> dict[str, Any]:
        """The declarations of a step's structures and operators."""
        return executor_declarations(each for unit in self.operator_units for each in unit.declarations)

    def table(self) -> dict[str, Any]:
        members = {
            "name": f'"{self.target.name}"',
            "lanes": self.target.lanes,
            "tiles": asdict(self.tiles),
            "format_count": len(self.formats),
            "quantize_draft": self.draft_quantizer,
            **{name: unit.symbol(name) for unit in self.operator_units for name in unit.signatures},
        }
        features = self.target.features
        return {
            "features": features,
            "formats": self.formats,
            "first_entries": {entry["id"]: index for index, entry in reversed([*enumerate(self.formats)])},
            "repackers": self.repackers,
            "members": members,
        }

    def _unit(self, function: str, *arguments: Any) -> Unit:
        self.units.append(Unit(self.target.name, self.platform, function, arguments))
        return self.units[-1]

    def _kernel(self, module: str, name: str, *arguments: Any) -> str:
        return self._unit(f"{module}:{name}_kernel", *arguments).symbol(name)

    def _repacker(self, source: Any, result: Any) -> dict[str, Any]:
        run = self._kernel("decode.repack", "repack", source, result)
        return {"from": tensor_type(source).id, "to": tensor_type(result).id, "run": run}

    def _outlier_kernels(self, operands: OperandLayout, longest_run: int, vectors: int) -> dict[str, Any]:
        if not operands.integer:
            return {}
        return {
            "outlier_ratio": operands.outlier_ratio(longest_run),
            "outlier_limit": self._kernel("matmul.outliers", "outlier_limit"),
            "take_outliers": self._kernel("matmul.outliers", "take_outliers"),
            "add_outliers": self._kernel("matmul.outliers", "add_outliers", operands, vectors),
        }

    def _uneven_block_kernels(self, exact: OperandLayout, panel: OperandLayout) -> dict[str, str]:
        if not panel.long and panel.run == exact.run:
            return {}
        return {
            name: self._kernel("matmul.uneven_blocks", name, exact) for name in ("find_uneven", "keep_runs")
        }

    def _operands(self, operands: OperandLayout, zero: int, longest_run: int) -> dict[str, Any]:
        most_chunks = longest_run // operands.run if operands.long else 1
        return {
            "run": operands.run,
            "most_chunks": most_chunks,
            "weight_words": [operands.weight_words(chunks) for chunks in range(most_chunks + 1)],
            "activation_words": [operands.activation_words(chunks) for chunks in range(most_chunks + 1)],
            "zero": zero,
            "prepare": self._kernel("matmul.activations", "prepare", operands.activations),
        }

    def _stream_tiles(self, format: Format, tiles: MatmulTiles) -> list[dict[str, Any]]:
        """The kernel for each count of few tokens."""
        target, tiles_by_tokens = self.target, []
        unrolled, row_tile = unrolled_token_counts(target, format), target.row_tile(format.rows)
        fewest_looped = min(set(range(1, FEW_TOKENS)) - set(unrolled))
        for tokens in [1, *range(1, FEW_TOKENS + 1)]:
            if tokens in unrolled:
                rows = unrolled_streams(target, format, tiles, tokens) * row_tile
                kernel = self._kernel("matmul.streaming", "stream", format.name, tokens, rows)
                distance = tiles.prefetch_bytes
            else:
                rows = tiles.batch_streams * row_tile
                kernel = self._kernel("matmul.streaming", "stream_batch", format.name, fewest_looped, rows)
                distance = tiles.batch_prefetch_bytes
            streams = memory_streams(format, rows)
            tiles_by_tokens.append(
                {"multiply": kernel, "rows": rows, "streams": streams, "prefetch_bytes": distance}
            )
        return tiles_by_tokens

    def _format(self, format: Format, tiles: MatmulTiles, most_columns: int) -> dict[str, Any]:
        target, name, kind = self.target, format.name, tensor_type(format.name)
        exact, panel = exact_operands(target, format), panel_operands(target, format, tiles)
        zero, coarsest = zero_code(target, format), format.scheme.coarsest_run
        faster = faster_layouts(target, name, tiles.layout)
        low, high = format.code_range if exact.integer else (0, 0)
        panel_zero = zero if panel == exact or panel.winograd_steps else 128 * bool(panel.largest)
        unroll = panel.turn(tiles.unroll)
        recode = "round" if tiles.requantized and requantized_operands(target, format) else "copy"
        sizes = ("interleave", "block_columns", "block_bytes", "header_bytes")
        return {
            "id": kind.id,
            "most_columns": most_columns,
            "info": {"name": f'"{name}"', **{size: getattr(kind, size) for size in sizes}},
            "block_columns": format.columns,
            "block_bytes": format.block_bytes,
            "row_tile": target.row_tile(format.rows),
            "faster_layouts": [layout.id for layout in [*faster, kind]],
            "lowest_code": low,
            "highest_code": high,
            "exact": self._operands(exact, zero, coarsest),
            "panel": self._operands(panel, panel_zero, coarsest)
            | self._outlier_kernels(panel, coarsest, tiles.tile_vectors),
            **self._uneven_block_kernels(exact, panel),
            "decode": self._kernel("matmul.streaming", "decode", name),
            "expand": self._kernel("matmul.panels", "expand", exact),
            "recode": self._kernel("matmul.panels", recode, exact, panel) if panel != exact else 0,
            "stream": self._stream_tiles(format, tiles),
            "multiply": [
                tokens
                and self._kernel("matmul.panels", "multiply", panel, tokens, tiles.tile_vectors, unroll)
                for tokens in range(tiles.tile_tokens + 1)
            ],
            "panel_turns": panel.steps // unroll,
            "panel_fetch_lines": panel_fetch_lines(tiles.tile_vectors * target.lanes, unroll),
            "tiles": {name: value for name, value in asdict(tiles).items() if not isinstance(value, str)},
            "division": asdict(self.settings.division),
        }
