"""The quantiser of one format: transpose a tile of rows, choose its codes, pack them and place them."""

from functools import reduce
from operator import or_
from typing import Any

from tvm import s_tir, te, tirx

from rowloom.schedules.formats import Format
from rowloom.schedules.quantizers import TILE_ROWS
from rowloom.schedules.quantizers.packing import PackedField, Part, packed_fields
from rowloom.schedules.quantizers.search import is_not_finite, per_block, quantities
from rowloom.schedules.targets import Target
from rowloom.schedules.targets.portable import Portable
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vectors import Expr, constant, shift_right, view_as

PARAMETERS = (
    "const void *x, const float *importance, int32_t *words, uint8_t *out, int32_t *failed, "
    "int32_t tiles, int32_t blocks"
)


def quantizer(target: Target, source: Format, format: Format, guided: bool) -> Kernel:
    """`x` is `tiles` * TILE_ROWS rows of `blocks` blocks, and `importance` has a value for each column.

    `words` is scratch. `failed` is set if a weight is not finite, or too large for the format.
    `guided` widens the search, for an `importance` that is not all ones.
    """
    fields = packed_fields(format)
    words = [word for field in fields for word in field.words]
    stages = [_encode(source, format, words, target, guided), _check(len(words))]
    first = 0
    for field in fields:
        stages.append(_place(format, field, first, len(words)))
        first += len(field.words)
    return Kernel("quantize", PARAMETERS, stages)


def _widen(kind: str, stored: Expr, primitives: Portable) -> Expr:
    if kind == "f16":
        return primitives.half_to_float(stored.astype("uint16"))
    return view_as("float32", stored.astype("int32") << 16 if kind == "bf16" else stored)


def _rounded_floats(x: Any, format: Format, primitives: Portable) -> dict[str, Any]:
    kind, k = format.locate("v", 0).kind, te.reduce_axis((0, format.columns))
    narrow = {"f16": primitives.float_to_half, "bf16": primitives.float_to_bf16}.get(kind)

    def rounded(at: Any, k: Expr) -> Expr:
        return narrow(at(x, k)).astype("int32") if narrow else view_as("int32", at(x, k))

    v = per_block(x, (format.columns,), "v", rounded)
    overflow = per_block(
        x, (), "overflow", lambda at: te.max(is_not_finite(_widen(kind, at(v, k), primitives)), k)
    )
    return {"v": v, "overflow": overflow}


def _encode(source: Format, format: Format, words: list[list[Part]], target: Target, guided: bool) -> Stage:
    """Each row's words for each block, with one more that tells of overflow."""
    tiles, blocks, columns = te.var("tiles"), te.var("blocks"), format.columns
    kind, primitives = source.locate("v", 0).kind, target.primitives
    x = te.placeholder((tiles, TILE_ROWS, blocks, columns), "int32" if kind == "f32" else "uint16", "x")
    importance = te.placeholder((blocks, columns), "float32", "importance")
    # Rows are copied first, since a power-of-two stride would put all their lines in one cache set.
    rows = te.compute(
        (tiles, blocks, TILE_ROWS, columns),
        lambda t, b, row, k: _widen(kind, x(t, row, b, k), primitives),
        "rows",
    )
    tile = te.compute((tiles, blocks, columns, TILE_ROWS), lambda t, b, k, row: rows[t, b, row, k], "tile")
    is_float = format.scheme.code is None
    stored = (
        _rounded_floats(tile, format, primitives)
        if is_float
        else quantities(tile, importance, format, primitives, guided)
    )

    def word(at: Any, index: Expr) -> Expr:
        picked = at(stored["overflow"])
        for position, parts in enumerate(words):
            bits = (shift_right(at(stored[p.quantity], p.index) & constant(p.mask), -p.shift) for p in parts)
            picked = tirx.if_then_else(index == position, reduce(or_, bits), picked)
        return picked

    result = per_block(tile, (len(words) + 1,), "words", word)
    sch = s_tir.Schedule(te.create_prim_func([x, importance, result]))
    # A vector may only run along a buffer's last axis.
    sch.transform_layout("rows", ("write", 0), lambda t, b, row, k: (t, b, row * columns + k))
    _schedule_by_block(sch, target)
    return Stage(sch.mod["main"])


def _schedule_by_block(sch: Any, target: Target) -> None:
    """Epilogue one block of a tile before starting the next, with everything between in the nearest cache."""
    *inner, result = sch.get_child_blocks(sch.get_sblock("root"))
    _, block_loop, word, lane = sch.get_loops(result)
    for block in reversed(inner):
        sch.compute_at(block, block_loop, preserve_unit_loops=True)
        sch.set_scope(block, 0, "local")
    sch.unroll(word)
    sch.vectorize(lane)
    for block in inner:
        name, loops = sch.get(block).name_hint, sch.get_loops(block)
        if sch.get(block).init is None:
            sch.vectorize(sch.split(loops[-1], [None, TILE_ROWS])[-1] if name == "rows" else loops[-1])
            if name == "fitted":
                sch.unroll(loops[-2])
            continue
        *outer, lane, k = loops
        if name == "moments":
            # As many candidates at once as leave a quarter of the registers for their sums.
            count = int(sch.get(outer[-2]).extent)
            at_once = min(count, max(1, target.registers * target.lanes // (8 * TILE_ROWS)))
            group, candidate = sch.split(outer[-2], [None, at_once])
            unrolled = [candidate, outer[-1]]
            sch.reorder(k, *unrolled, lane)
            for loop in (group, *unrolled):
                sch.unroll(loop)
        else:
            sch.reorder(k, lane)
        sch.vectorize(lane)
        sch.decompose_reduction(block, k)


def _check(count: int) -> Stage:
    words = te.placeholder((te.var("tiles"), te.var("blocks"), count + 1, TILE_ROWS), "int32", "words")
    t, b = (te.reduce_axis((0, extent)) for extent in words.shape[:2])
    failed = te.compute((TILE_ROWS,), lambda row: te.max(words[t, b, count, row], [t, b]), "failed")
    sch = s_tir.Schedule(te.create_prim_func([words, failed]))
    row, *steps = sch.get_loops("failed")
    sch.reorder(*steps, row)
    sch.vectorize(row)
    sch.decompose_reduction("failed", steps[0])
    return Stage(sch.mod["main"])


def _place(format: Format, packed: PackedField, first: int, count: int) -> Stage:
    """Copy the words of one field to their rows' blocks."""
    tiles, blocks, group, size = te.var("tiles"), te.var("blocks"), format.rows, packed.word_bytes
    words = te.placeholder((tiles, blocks, count + 1, 4 * TILE_ROWS), "uint8", "words")
    out = te.compute(
        (tiles, TILE_ROWS // group, blocks, len(packed.words), group, size),
        lambda t, g, b, word, row, byte: words[t, b, first + word, 4 * (g * group + row) + byte],
        "out",
    )
    sch = s_tir.Schedule(te.create_prim_func([words, out]))
    _, g, b, *block = sch.get_loops("out")
    sch.reorder(b, g)
    in_registers(sch, block if len(packed.words) * group <= 64 else block[1:])
    group_bytes = blocks * format.block_bytes
    strides = (TILE_ROWS // group * group_bytes, group_bytes, format.block_bytes, group * size, size, 1)
    return Stage(sch.mod["main"], {"out": View("out", packed.field.offset, strides)})
