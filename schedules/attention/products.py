"""Attention's two products, for a register tile of queries and one page: with its keys, and with its values.

They multiply int16 codes, which most CPUs do twice as fast as floats. For so few queries that encoding a
caller's cache would cost more than it saves, the same schedule multiplies floats. Either way, a query's
result does not depend on the tile that it is in.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from rowloom.schedules.attention.softmax import LOG2_E
from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines, prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import FLOAT_TILE_ROWS, HEAD_PADDING
from rowloom.schedules.tiles.settings import AttentionTiles
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vector_loops import runs, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr, convert

Epilogue = Callable[[Expr, Expr, Expr], Expr]  # of a dot product, its row and its column

_SCORES = "int32_t n, int32_t rows, int32_t steps, float *scores"
_SUMS = "int32_t n, int32_t rows, int32_t steps, const float *decays, float *sums"
_PREFETCH = "int64_t prefetch_address, int64_t prefetch_stride"


def product_kernels(target: Target, tiles: AttentionTiles) -> list[Kernel]:
    n, factor = te.var("n", "int32"), te.var("factor", "float32")
    key_scales, channel_scales = vector("key_scales", n), vector("channel_scales", n)
    scales = vector("scales", tiles.attention_rows)
    codes = _Products(target, tiles, Dot("int16"), tiles.attention_rows, prefetches=True)
    floats = _Products(target, tiles, Dot("f32"), FLOAT_TILE_ROWS, prefetches=False)
    of_codes = "const int16_t *cached, const int16_t *operand, const float *scales"
    of_floats = "const float *cached, const float *operand"
    return [
        Kernel(
            "attention_scores",
            f"{of_codes}, const float *key_scales, {_SCORES}, {_PREFETCH}",
            codes.scores(n, lambda dot, row, position: dot * key_scales[position] * scales[row]),
        ),
        Kernel(
            "attention_values",
            f"{of_codes}, const float *channel_scales, {_SUMS}, {_PREFETCH}",
            codes.sums(n, lambda dot, row, channel: dot * (scales[row] * channel_scales[channel])),
        ),
        Kernel(
            "attention_float_scores",
            f"{of_floats}, float factor, {_SCORES}",
            floats.scores(n, lambda dot, row, position: dot * (factor * LOG2_E)),
        ),
        Kernel("attention_float_values", f"{of_floats}, {_SUMS}", floats.sums(n, lambda dot, *_: dot)),
    ]


@dataclass(frozen=True)
class _Products:
    """Stages for each count of rows up to `most_rows`. `operand` is the rows' queries, or their weights."""

    target: Target
    tiles: AttentionTiles
    dot: Dot
    most_rows: int
    prefetches: bool

    def scores(self, n: Expr, epilogue: Epilogue) -> list[Stage]:
        """Queries times the keys of n positions, a whole number of strips."""
        lanes, vectors = self.target.lanes, self.tiles.attention_vectors
        views = {"result": View("scores", 0, (vectors * lanes, self.tiles.attention_page, lanes, 1))}
        return [
            self._product(rows, vectors, 0, n // (vectors * lanes), epilogue, views)
            for rows in range(1, self.most_rows + 1)
        ]

    def sums(self, n: Expr, epilogue: Epilogue) -> list[Stage]:
        """Decay the rows' sums, of n channels each, and add the weighted values."""
        lanes, words = self.target.lanes, self.tiles.attention_page // self.dot.depth
        decays = vector("decays", self.most_rows)
        before = te.placeholder((self.most_rows, n), "float32", "before")

        def stage(rows: int, vectors: int, start: Expr, strips: Expr) -> Stage:
            views = {
                "cached": View("cached", start, (vectors * lanes, lanes, n, 1)),
                "operand": View("operand", 0, (words, 1)),
                "before": View("sums"),
                "result": View("sums", start, (vectors * lanes, n, lanes, 1)),
            }

            def updated(dot: Expr, row: Expr, column: Expr) -> Expr:
                return before[row, start + column] * decays[row] + epilogue(dot, row, start + column)

            return self._product(rows, vectors, start // lanes, strips, updated, views)

        tile_width = self.tiles.attention_vectors * lanes
        widths = sorted({tile_width, min(HEAD_PADDING, tile_width)}, reverse=True)
        return [
            stage(rows, width // lanes, start, strips)
            for rows in range(1, self.most_rows + 1)
            for start, strips, width in runs(n, widths)
        ]

    def _product(
        self,
        rows: int,
        vectors: int,
        first: Expr,
        strips: Expr,
        epilogue: Epilogue,
        views: Mapping[str, View],
    ) -> Stage:
        """`result[row, column] = epilogue(operand[row] . cached[column], ...)`, if there are `rows` rows.

        A strip is the `vectors` vectors of columns that one register tile covers. The first is vector
        `first` of all that the kernel reads, which tells how far its prefetching has come.
        """
        lanes, steps = self.target.lanes, te.var("steps", "int32")
        cached = te.placeholder((strips, vectors, steps, lanes), self.dot.word, "cached")
        operand = te.placeholder((rows, steps), self.dot.word, "operand")
        step, unit, j = (te.reduce_axis((0, n)) for n in (steps, 1, self.dot.depth))

        def dot(strip: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
            at = step + unit  # the intrinsic has a loop over steps, but several at a time invite spills
            return te.sum(self.dot.product(cached[strip, v, at, lane], operand[row, at], j), [step, unit, j])

        def result(strip: Expr, row: Expr, v: Expr, lane: Expr) -> Expr:
            column = (strip * vectors + v) * lanes + lane
            return epilogue(convert("float32", dots(strip, row, v, lane)), row, column)

        dots = te.compute((strips, rows, vectors, lanes), dot, "dots")
        sch = schedule_of(te.compute(dots.shape, result, "result"))
        strip, *tile, step, _, _ = sch.get_loops("dots")
        sch.reverse_compute_at("result", strip, preserve_unit_loops=True)
        sch.set_scope("dots", 0, "local")
        sch.reorder(step, *tile)
        in_registers(sch, sch.get_loops("result")[1:][-3:])
        in_registers(sch, sch.get_loops(sch.decompose_reduction("dots", step))[1:])
        sch.tensorize(tile[0], tile_intrinsic(self.target, self.dot, rows, vectors, 1))

        def only_for_these_rows(body: Any, parameters: Mapping[str, Expr]) -> Any:
            return tirx.IfThenElse(parameters["rows"] == rows, body, None)

        function, turn = sch.mod["main"], sch.get(step).loop_var
        if self.prefetches:
            position = (sch.get(strip).loop_var * steps + turn) * vectors + first * steps
            lines = prefetch_lines(position, max(1, vectors * lanes * 4 // CACHE_LINE))
            function = prefetching(self.target, function, turn, lines)
        return Stage(function, views, only_for_these_rows)
