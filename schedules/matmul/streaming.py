"""The kernels that read a format's stored bytes. All others are shared among formats."""

from typing import Any

from tvm import s_tir, te, tirx

from rowloom.schedules.decode import virtual
from rowloom.schedules.formats import Format
from rowloom.schedules.matmul.product import ColumnSplit, panel_views, scheduled_product, weight_tensors
from rowloom.schedules.microkernel.prefetch import CACHE_LINE, prefetch_lines
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import exact_operands, memory_streams, zero_code
from rowloom.schedules.tir.intrinsics import in_registers
from rowloom.schedules.tir.lowering import Kernel, Stage
from rowloom.schedules.tir.vectors import Expr

PRODUCT_PARAMETERS = (
    "const void *activations, float *sums, int32_t sums_stride, int32_t blocks, "
    "int64_t prefetch_address, int64_t prefetch_stride"
)


def stream_kernel(target: Target, format: Format, tokens: int, rows: int) -> Kernel:
    """For few tokens: decodes some row tiles in registers and multiplies them at once."""
    operands = exact_operands(target, format)
    shape = ColumnSplit.of(operands, format.columns // operands.run)
    groups, streams = rows // format.rows, memory_streams(format, rows)
    lines = streams * -(-format.block_bytes * groups // (streams * CACHE_LINE))  # of a block
    per_run = -(-lines // shape.runs)

    def fetched(turn: Expr, run: Expr) -> list[Expr]:
        """A block's worth of lines from each of some places, `stream_stride` bytes from one another."""
        (first,) = prefetch_lines(turn // shape.runs, 1)
        indices = [tirx.min(run * per_run + i, lines - 1).astype("int64") for i in range(per_run)]
        return [
            first + i % streams * te.var("stream_stride", "int64") + i // streams * CACHE_LINE
            for i in indices
        ]

    centred, decoding = zero_code(target, format) == 0, virtual.decoding(target, format, operands)
    stage = scheduled_product(
        target,
        operands,
        shape,
        tokens,
        rows // target.lanes,
        centred=centred,
        fetched=fetched,
        decoding=decoding,
    )
    return Kernel(
        "stream", f"{virtual.PARAMETERS}, {PRODUCT_PARAMETERS}, int64_t stream_stride", [stage], aliased=True
    )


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
