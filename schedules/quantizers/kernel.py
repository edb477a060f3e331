"""The quantiser of one format: transpose a tile of rows, search for its quantities, and pack them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import xor
from typing import Any

from tvm import te, tirx

from rowloom.schedules.formats import Format
from rowloom.schedules.quantizers import SCRATCH_BYTES, TILE_ROWS
from rowloom.schedules.quantizers.packing import WORD_BYTES, Word, packed_words
from rowloom.schedules.quantizers.rounding import is_not_finite, narrowed, widened
from rowloom.schedules.quantizers.search import Search
from rowloom.schedules.quantizers.structure import WHOLE_ROW, structure_of
from rowloom.schedules.quantizers.tile import Tile, Values, integers
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.lowering import Kernel, Loop, Parameters, Stage, View
from rowloom.schedules.tir.vectors import Expr, Statements, shift_right, shim, typed, view_as, zipped

PARAMETERS = (
    "const void *x, const float *importance, int32_t *scratch, uint8_t *out, int32_t *failed, "
    "int32_t tiles, int32_t blocks"
)
FLOATS, INTEGERS = typed("float32", TILE_ROWS), typed("int32", TILE_ROWS)


def quantizer(target: Target, source: Format, format: Format, guided: bool) -> Kernel:
    """`x` is `tiles` * TILE_ROWS rows of `blocks` blocks, and `importance` has a value for each column.

    `failed` has TILE_ROWS entries, which must start as zeros. One is set if a weight is not finite, or too
    large for the format. `guided` widens the search, for an `importance` that is not all ones.
    """
    # A header holds what a row's blocks share, so they are searched together. Other blocks stand alone.
    by_row = format.header_bytes > 0
    blocks, block = te.var("blocks"), te.var("block")
    tile = Tile(target, blocks * format.columns if by_row else format.columns)
    x = Values(te.placeholder((tile.columns,), FLOATS, "x"), 1)
    importance = te.placeholder((tile.columns,), "float32", "importance")
    if format.scheme.code:
        search = Search(tile, structure_of(format), x, importance, guided)
        stored, failed = search.stored, search.failed
    else:
        stored, failed = _rounded_floats(tile, x, format.locate("v", 0).kind)

    function, placed = tile.scheduled([x.tensor, importance], [*stored.values(), failed])
    starts = _scratch_starts([x, *placed], format.columns)
    views = {name: View("scratch", start(blocks)) for name, start in starts.items()}
    views["importance"] = View("importance", 0 if by_row else block * format.columns)

    def first_column(parameters: Parameters) -> Expr:
        """Of the block, among the columns that are searched together."""
        return parameters["block"] * format.columns if by_row else 0

    def transpose(parameters: Parameters) -> list[Any]:
        return _transposed(target, source, format.columns, first_column(parameters), parameters)

    def pack(parameters: Parameters) -> list[Any]:
        declarations: list[Any] = []
        scratch, flags = (_buffer(parameters[name], INTEGERS, declarations) for name in ("scratch", "failed"))

        def read(values: Values, column: int) -> Expr:
            start = starts[values.tensor.name](parameters["blocks"])
            return scratch[start + values.index(first_column(parameters) + column)]

        spans = {name: values.span or format.columns for name, values in stored.items()}
        words = packed_words(format, spans)
        packing = _packed(format, words, lambda name, column: read(stored[name], column), parameters)
        return [*declarations, tirx.BufferStore(flags, flags[0] | read(failed, 0), [0]), *packing]

    load, compute, store = (list[Any]([step, _fence]) for step in (transpose, Stage(function, views), pack))
    if by_row:
        body = [Loop("block", "blocks", load), *compute, Loop("block", "blocks", store)]
    else:
        body = [Loop("block", "blocks", [*load, *compute, *store])]
    steps: list[Any] = [partial(_cleared, format), _fence, *body]
    return Kernel("quantize", PARAMETERS, [Loop("tile", "tiles", steps)])


def _fence(_: Parameters) -> list[Any]:
    """TVM tells LLVM that buffers never overlap, but the steps see one memory through several."""
    source = """
        define i32 @fence() {
          call void asm sideeffect "", "~{memory}"()
          ret i32 0
        }"""
    return [tirx.Evaluate(shim("int32", "fence", source, pure=False))]


def _rounded_floats(tile: Tile, x: Values, kind: str) -> tuple[dict[str, Values], Values]:
    primitives = tile.target.primitives
    v = tile.compute("v", 1, lambda k: narrowed(kind, x(k), primitives))
    failed = tile.reduce(
        "failed",
        WHOLE_ROW,
        1,
        tirx.max,
        integers(0),
        lambda k: is_not_finite(widened(kind, v(k), primitives)),
    )
    return {"v": v}, failed


def _scratch_starts(placed: Sequence[Values], columns: int) -> Mapping[str, Callable[[Expr], Expr]]:
    """Where each tensor begins, in vectors, given the number of blocks in a row."""
    starts, fixed, per_block = {}, 0, 0
    for values in placed:
        starts[values.tensor.name] = lambda count, fixed=fixed, per_block=per_block: count * per_block + fixed
        length, *further = values.tensor.shape
        if isinstance(length, tirx.IntImm):
            fixed += int(length) * math.prod(map(int, further))
        else:
            per_block += columns // values.span * math.prod(map(int, further))
    assert 4 * TILE_ROWS * (fixed + per_block) <= SCRATCH_BYTES * columns
    return starts


def _buffer(pointer: Expr, dtype: str, declarations: list[Any]) -> Any:
    buffer = tirx.decl_buffer((2**31 - 1,), dtype, "memory", data_alignment=1, layout=None)
    data = tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), pointer)
    declarations.append(tirx.DeclBuffer(buffer, data=data))
    return buffer


def _repeated(count: Expr, body: Callable[[Expr], Any]) -> Any:
    turn = tirx.Var("i", "int32")
    return tirx.For(turn, 0, count, tirx.ForKind.SERIAL, body(turn))


def _cleared(format: Format, parameters: Parameters) -> list[Any]:
    """Zeros for a tile's bytes, of which those that are padding stay."""
    statements = list[Any]()
    out = _buffer(parameters["out"], "uint8", statements)
    size = TILE_ROWS // format.rows * _group_bytes(format, parameters)
    zero = tirx.const(0, "uint8")
    return [
        *statements,
        _repeated(size, lambda i: tirx.BufferStore(out, zero, [parameters["tile"] * size + i])),
    ]


def _group_bytes(format: Format, parameters: Parameters) -> Expr:
    return format.header_bytes + parameters["blocks"] * format.block_bytes


def _transposed(
    target: Target, source: Format, columns: int, first: Expr, parameters: Parameters
) -> list[Any]:
    """Bring one block to the start of the scratch memory, from column `first` on: floats, a row to a lane."""
    kind, statements = source.locate("v", 0).kind, list[Any]()
    x = _buffer(parameters["x"], "int32" if kind == "f32" else "uint16", statements)
    scratch = _buffer(parameters["scratch"], FLOATS, statements)

    def square(index: Expr) -> Any:
        code, rows = Statements(), []
        for row in range(TILE_ROWS):
            block = (parameters["tile"] * TILE_ROWS + row) * parameters["blocks"] + parameters["block"]
            stored = x[tirx.Ramp(block * columns + index * TILE_ROWS, 1, TILE_ROWS)]
            rows.append(code.let(widened(kind, stored, target.primitives)))
        for _ in range(TILE_ROWS.bit_length() - 1):
            pairs = zip(rows[: TILE_ROWS // 2], rows[TILE_ROWS // 2 :], strict=True)
            rows = [code.let(half) for pair in pairs for half in zipped(*pair)]
        start = first + index * TILE_ROWS
        return code.take(*(tirx.BufferStore(scratch, column, [start + k]) for k, column in enumerate(rows)))

    return [*statements, _repeated(columns // TILE_ROWS, square)]


def _packed(
    format: Format, words: Sequence[Word], read: Callable[[str, int], Expr], parameters: Parameters
) -> list[Any]:
    """Put one block's words together for all rows at once, and copy each row's to their places."""
    vector_bytes, statements = WORD_BYTES * TILE_ROWS, list[Any]()
    out = _buffer(parameters["out"], "uint8", statements)
    held = tirx.decl_buffer((len(words) * vector_bytes,), "uint8", "words", scope="local", layout=None)
    statements.append(tirx.AllocBuffer(held))
    for index, word in enumerate(words):
        parts = (
            shift_right(read(quantity, column) & integers(mask), -shift)
            for (quantity, column, shift), mask in word.masks.items()
        )
        value = view_as("uint8", reduce(xor, parts, integers(0)))
        statements.append(tirx.BufferStore(held, value, [_bytes(index * vector_bytes, vector_bytes)]))

    def copy(row: Expr) -> Any:
        group = parameters["tile"] * (TILE_ROWS // format.rows) + row // format.rows
        first_block = group * _group_bytes(format, parameters) + format.header_bytes
        stores = []
        for index, word in enumerate(words):
            start = first_block if word.offset < 0 else first_block + parameters["block"] * format.block_bytes
            value = held[_bytes(index * vector_bytes + row * WORD_BYTES, word.size)]
            place = start + word.offset + row % format.rows * word.row_step
            stores.append(tirx.BufferStore(out, value, [_bytes(place, word.size)]))
        return Statements().take(*stores)

    return [*statements, _repeated(TILE_ROWS, copy)]


def _bytes(start: Expr, count: int) -> Expr:
    return tirx.Ramp(start, 1, count) if count > 1 else start
