"""Moving rows of codes to their places in a page, where a product finds a word in each lane.

Keys are [vector of positions][pair of channels][lane], and values are [pair of positions][channel]. The
word holds the pair. Keys as floats go the same way, with one channel in a word.
"""

from typing import Any

from tvm import te, tirx

from rowloom.schedules.attention.rows import map_rows
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.attention_sizes import HEAD_PADDING
from rowloom.schedules.tir.lowering import Kernel, Parameters, Stage, View
from rowloom.schedules.tir.vector_loops import elementwise, schedule_of, vector
from rowloom.schedules.tir.vectors import Expr, Statements, concatenate, convert, unzipped


def page_kernels(target: Target) -> list[Kernel]:
    return [_place_key(target), _place_keys(target), _place_values(target), _place_second_value(target)]


def _place_key(target: Target) -> Kernel:
    """One position. `keys` points at its lane."""
    words = te.var("words", "int32")
    codes = vector("codes", words, "int32")
    sch = schedule_of(te.compute((words,), lambda word: codes(word), "result"))
    stage = Stage(sch.mod["main"], {"result": View("keys", 0, (target.lanes,))})
    return Kernel("place_key", "const void *codes, int32_t words, void *keys", [stage])


def _place_keys(target: Target) -> Kernel:
    """A vector of positions, transposed in registers a few words at a time."""
    lanes, width = target.lanes, min(target.lanes, HEAD_PADDING // 2)
    words = te.var("words", "int32")
    codes = te.placeholder((lanes, words), "int32", "codes")
    # The expression copies each tile row by row. `transposed` then reorders what it stores.
    shape = (words // width, lanes, width)
    sch = schedule_of(te.compute(shape, lambda tile, row, word: codes(row, tile * width + word), "keys"))
    _, row, word = sch.get_loops("keys")
    sch.unroll(row)
    sch.vectorize(word)

    def transposed(loop: Any, _: Parameters) -> Any:
        code, stores, rows_in_vector = Statements(), list(loop.body.seq), lanes // width
        vectors = [
            code.let(concatenate([store.value for store in stores[first : first + rows_in_vector]]))
            for first in range(0, lanes, rows_in_vector)
        ]
        # Taking the even words and then the odd ones moves one bit of the column above those of the row.
        for _round in range(width.bit_length() - 1):
            halves = [unzipped(*vectors[i : i + 2]) for i in range(0, width, 2)]
            vectors = [code.let(pair[side]) for side in (0, 1) for pair in halves]
        placed = [
            tirx.BufferStore(stores[0].buffer, value, [loop.loop_var, 0, tirx.Ramp(i * lanes, 1, lanes)])
            for i, value in enumerate(vectors)
        ]
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, code.take(*placed))

    stage = Stage(sch.mod["main"], expand=transposed)
    return Kernel("place_keys", "const void *codes, int32_t words, void *keys", [stage])


def _word(low: Expr, high: Expr) -> Expr:
    return convert("int32", low) & 0xFFFF | convert("int32", high) << 16


def _place_values(target: Target) -> Kernel:
    n, pairs = te.var("n", "int32"), te.var("pairs", "int32")
    codes = te.placeholder((pairs, 2, n), "uint16", "codes")

    def word(pair: Expr, i: Expr) -> Expr:
        return _word(codes(pair, 0, i), codes(pair, 1, i))

    stages = map_rows(word, pairs, n, target.lanes, "values")
    return Kernel("place_values", "const int16_t *codes, int32_t pairs, int32_t n, int16_t *values", stages)


def _place_second_value(target: Target) -> Kernel:
    """The second position of a pair whose first is in place."""
    n = te.var("n", "int32")
    codes, values = vector("codes", n, "uint16"), vector("values", n, "int32")
    stages = elementwise(lambda i: _word(values(i), codes(i)), n, [target.lanes], to="values")
    return Kernel("place_second_value", "const int16_t *codes, int32_t n, int16_t *values", stages)
