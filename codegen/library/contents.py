"""What a library holds for one target: the units to compile, and the C table that points at them."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from rowloom.codegen.library.machine import Platform
from rowloom.codegen.library.units import Unit
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import FASTER_FORM, tensor_type
from rowloom.schedules.formats import FORMATS, Format
from rowloom.schedules.targets import Target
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
    stream_widths,
)


def find_formats(names: str | Iterable[str] | None) -> list[str]:
    """The named formats, with the layouts that they are repacked to for speed. None is all."""
    if names is None:
        return list(FORMATS)
    wanted = {tensor_type(n.strip()).name for n in (names.split(",") if isinstance(names, str) else names)}
    if unsupported := wanted - FORMATS.keys():
        raise RowloomError(f"there are no kernels for {min(unsupported)}; `codegen info` lists the formats")
    wanted |= {FASTER_FORM[name].name for name in wanted & FASTER_FORM.keys()}
    return [name for name in FORMATS if name in wanted]


class Contents:
    def __init__(
        self, target: Target, platform: Platform, formats: list[str], schedule: TileSettings
    ) -> None:
        self.target, self.platform, self.schedule = target, platform, schedule
        self.units: list[Unit] = []
        self.tiles = schedule.attention_tiles(target)
        self.matmul_tiles = {
            name: {shape: schedule.matmul_tiles(target, FORMATS[name], shape) for shape in SHAPE_CLASSES}
            for name in formats
        }
        self.operator_units = [
            self._unit("operators.vector:operator_kernels"),
            self._unit("attention.kernels:attention_kernels", self.tiles),
        ]
        self.formats = [
            self._format(FORMATS[name], tiles, most_columns)
            for name, classes in self.matmul_tiles.items()
            # Classes with the same tiles share an entry.
            for tiles, most_columns in {classes[shape]: most for shape, most in SHAPE_CLASSES.items()}.items()
        ]
        pairs = [(base, name) for name in formats if (base := tensor_type(name).base) in formats]
        self.repackers = [self._repacker(*way) for pair in pairs for way in (pair, pair[::-1])]

    def operators(self) -> dict[str, str]:
        """The C parameters of each operator. Like `table`, it needs the units compiled."""
        return {
            name: parameters for unit in self.operator_units for name, parameters in unit.signatures.items()
        }

    def table(self) -> dict[str, Any]:
        members = {
            "name": f'"{self.target.name}"',
            "lanes": self.target.lanes,
            "tiles": asdict(self.tiles),
            "format_count": len(self.formats),
            **{name: unit.symbol(name) for unit in self.operator_units for name in unit.signatures},
        }
        features = self.target.features
        return {
            "features": features,
            "formats": self.formats,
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

    def _format(self, format: Format, tiles: MatmulTiles, most_columns: int) -> dict[str, Any]:
        target, name, kind = self.target, format.name, tensor_type(format.name)
        exact, panel = exact_operands(target, format), panel_operands(target, format, tiles)
        zero, coarsest = zero_code(target, format), format.scheme.coarsest_run
        faster = kind if tiles.keep_layout else FASTER_FORM.get(name, kind)
        low, high = format.code_range if exact.integer else (0, 0)
        rows = tiles.streams * target.row_tile(format.rows)
        streams = {
            tokens: {
                "multiply": self._kernel("matmul.streaming", "stream", name, tokens, rows),
                "tokens": tokens,
            }
            for tokens in stream_widths(target, format, rows)
        }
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
            "faster_layout": faster.id,
            "lowest_code": low,
            "highest_code": high,
            "exact": self._operands(exact, zero, coarsest),
            "panel": self._operands(
                panel, zero if panel == exact or panel.winograd_steps else 128 * bool(panel.largest), coarsest
            ),
            "decode": self._kernel("matmul.streaming", "decode", name),
            "expand": self._kernel("matmul.panels", "expand", exact),
            "recode": self._kernel("matmul.panels", recode, exact, panel) if panel != exact else 0,
            "stream": [streams[min(n for n in streams if n >= tokens)] for tokens in range(max(streams) + 1)],
            "stream_tokens": max(streams),
            "stream_rows": rows,
            "memory_streams": memory_streams(format, rows),
            "multiply": [
                tokens
                and self._kernel("matmul.panels", "multiply", panel, tokens, tiles.tile_vectors, unroll)
                for tokens in range(tiles.tile_tokens + 1)
            ],
            "panel_turns": panel.steps // unroll,
            "panel_fetch_lines": panel_fetch_lines(tiles.tile_vectors * target.lanes, unroll),
            "tiles": asdict(tiles),
            "division": asdict(self.schedule.division),
        }
