"""The kernels that read a format's stored bytes. All others are shared among formats.

For few tokens, weights are decoded in registers as they stream in, and each is read once. Both schedules add
up a token's products in the same order, so its result has the same bits however many tokens come with it.
"""

from dataclasses import replace
from typing import Any

from tvm import s_tir, te, tirx

from rowloom.schedules.decode import virtual
from rowloom.schedules.formats import Format
from rowloom.schedules.matmul.product import (
    ColumnSplit,
    activation_views,
    panel_views,
    product_stage,
    scheduled_product,
    tile_product,
    weight_tensors,
)
from rowloom.schedules.microkernel.dots import Dot, tile_intrinsic
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines, prefetching
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import exact_operands, memory_streams, streamed_operands, zero_code
from rowloom.schedules.tir.intrinsics import in_registers, separate_start
from rowloom.schedules.tir.lowering import Kernel, Stage, View
from rowloom.schedules.tir.vectors import Expr

STREAM_PARAMETERS = (
    f"{virtual.PARAMETERS}, const void *activations, int32_t tokens, float *sums, int32_t sums_stride, "
    "int32_t blocks, int64_t prefetch_address, int32_t prefetch_jump"
)


def stream_kernel(target: Target, format: Format, tokens: int, rows: int) -> Kernel:
    """For just so many tokens, whose sums stay in registers."""
    operands = streamed_operands(target, format)
    shape = ColumnSplit.of(operands, format.columns // operands.run)
    lines = -(-_stream_bytes(format, rows) // CACHE_LINE)
    per_run = -(-lines // shape.runs)

    def fetched(turn: Expr, run: Expr) -> list[Expr]:
        offsets = [tirx.min(run * per_run + i, lines - 1) * CACHE_LINE for i in range(per_run)]
        return _prefetched(target, format, rows, turn // shape.runs, offsets)

    stage = scheduled_product(
        target,
        operands,
        shape,
        tokens,
        rows // target.lanes,
        centred=zero_code(target, format) == 0,
        fetched=fetched,
        decoding=virtual.decoding(target, format, operands),
    )
    stage = replace(stage, views={**stage.views, **_activation_views(target, format, tokens)})
    return Kernel("stream", STREAM_PARAMETERS, [stage], aliased=True)


def stream_batch_kernel(target: Target, format: Format, fewest: int, rows: int) -> Kernel:
    """For `fewest` tokens or more. A run's weights stay in registers while a loop takes each token."""
    operands, vectors, tokens = streamed_operands(target, format), rows // target.lanes, te.var("tokens")
    shape, centred = ColumnSplit.of(operands, format.columns // operands.run), zero_code(target, format) == 0
    sch = s_tir.Schedule(tile_product(operands, shape, tokens, vectors, target.lanes, centred))
    sums, dots = sch.get_sblock("sums"), sch.get_sblock("dots")
    token, vector, lane, block, run = sch.get_loops(sums)
    sch.reorder(block, run, token, vector, lane)
    sch.compute_at(dots, token, preserve_unit_loops=True)
    sch.set_scope(dots, 0, "local")
    in_registers(sch, (vector, lane))

    _keep_in_registers(sch, run, dots, "codes")
    for name in operands.extra_names:
        _keep_in_registers(sch, run, sums, name)
    one_token, vector, lane, chunk, step, item = sch.get_loops(dots)[-6:]
    sch.reorder(chunk, one_token, vector, lane, step, item)
    in_registers(sch, sch.get_loops(separate_start(sch, dots, chunk))[-3:])
    in_registers(sch, sch.get_loops(separate_start(sch, sums, block))[-2:])
    dot = Dot(operands.element, operands.largest)
    sch.tensorize(one_token, tile_intrinsic(target, dot, 1, vectors, operands.steps, "local", by_step=True))
    sch.unroll(run)

    # Prefetches go evenly with the tokens. In a burst, they read a tenth slower.
    block_index, run_index, token_index = (sch.get(loop).loop_var for loop in (block, run, token))
    run_bytes = -(-_stream_bytes(format, rows) // shape.runs)
    start = run_index * run_bytes + token_index * (run_bytes // tokens)
    offsets = [start + line for line in range(0, -(-run_bytes // fewest), CACHE_LINE)]
    addresses = _prefetched(target, format, rows, block_index, offsets)
    function = prefetching(target, sch.mod["main"], token_index, addresses, level=1)
    views, decoding = _activation_views(target, format, tokens), virtual.decoding(target, format, operands)
    stage = product_stage(target, operands, function, views, 1, decoding)
    return Kernel("stream_batch", STREAM_PARAMETERS, [stage], aliased=True)


def _keep_in_registers(sch: Any, loop: Any, reader: Any, name: str) -> None:
    """Each turn of `loop` first copies to registers what `reader` needs of a tensor."""
    index = [region.source.name for region in sch.get(reader).reads].index(name)
    copy = sch.cache_read(reader, index, "local")
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    in_registers(sch, sch.get_loops(copy)[2:])


def _stream_bytes(format: Format, rows: int) -> int:
    """What one block of these rows takes of each stream."""
    return format.block_bytes * rows // format.rows // memory_streams(format, rows)


def _prefetched(target: Target, format: Format, rows: int, block: Expr, offsets: list[Expr]) -> list[Expr]:
    """The addresses at these offsets from where each stream has come to at a block.

    A stream runs on from `prefetch_address` in its own group, and from the block `prefetch_jump` on in the
    group that takes its place in the next tile.
    """
    if not target.primitives.prefetches_streams:
        return []
    streams, stride = memory_streams(format, rows), te.var("stride", "int64")
    (first,) = prefetch_lines(block, 1, step=_stream_bytes(format, rows))
    first += tirx.Select(block < te.var("prefetch_jump"), tirx.const(0, "int64"), stride * (streams - 1))
    return [
        first + stream * stride + offset.astype("int64") for offset in offsets for stream in range(streams)
    ]


def _activation_views(target: Target, format: Format, tokens: Expr) -> dict[str, View]:
    """Activations come in the exact operand layout. Floats stream in shorter runs, cut from those."""
    exact, streamed = exact_operands(target, format), streamed_operands(target, format)
    views = activation_views(exact, ColumnSplit.of(exact, format.columns // exact.run), tokens)
    if exact.integer:
        return views
    block, _, *inner = views["activation_words"].strides
    return {"activation_words": View("activations", 0, (block, streamed.steps, *inner))}


def decode_kernel(target: Target, format: Format) -> Kernel:
    """Decodes a row tile into a panel of the format's exact operand layout."""
    operands = exact_operands(target, format)
    shape = ColumnSplit.of(operands, format.columns // operands.run)
    stored = weight_tensors(operands, shape, target.row_tile(format.rows) // target.lanes, target.lanes)
    copies = [copy_of(tensor, f"panel_{tensor.name}") for tensor in stored]
    sch = s_tir.Schedule(te.create_prim_func([*stored, *copies]))
    for copy in copies:
        in_registers(sch, sch.get_loops(copy.name)[2:])
    if operands.integer:
        sch.merge(*(sch.get_loops(copy.name)[1] for copy in copies))
    sch.unroll(sch.get_loops(copies[0].name)[1])
    views = panel_views(operands, shape, target.lanes, "panel", "panel_")
    stage = Stage(sch.mod["main"], views, virtual.decoding(target, format, operands))
    return Kernel(
        "decode", f"{virtual.PARAMETERS}, void *panel, int32_t panel_stride, int32_t blocks", [stage]
    )


def copy_of(tensor: Any, name: str) -> Any:
    return te.compute(tensor.shape, lambda *at: tensor[at], name)
