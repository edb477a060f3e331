"""Rewriting blocks in another layout of the same quantities."""

from collections import defaultdict
from functools import reduce
from operator import xor

from tvm import tirx

from rowloom.schedules.decode.moves import Mover
from rowloom.schedules.decode.windows import BlockMemory, addresses, windows_of
from rowloom.schedules.formats import Format
from rowloom.schedules.formats.notation import Bit
from rowloom.schedules.targets import Target
from rowloom.schedules.tir.lowering import Kernel, Parameters
from rowloom.schedules.tir.vectors import Expr, Statements


def origins(source: Format, result: Format) -> dict[int, Bit]:
    """Each stored bit of row 0 of `result`, as a XOR of stored bits of `source`."""
    # Signs and Gray codes XOR several stored bits, so this is Gaussian elimination.
    equations: dict[int, tuple[Bit, Bit]] = {}  # by their highest unknown
    for quantity in result.places:
        for column in range(result.columns):
            wanted, given = (format.locate(quantity, column).bits for format in (result, source))
            for unknowns, value in zip(wanted, given, strict=True):
                while unknowns and (earlier := equations.get(max(unknowns))):
                    unknowns, value = unknowns ^ earlier[0], value ^ earlier[1]
                if unknowns:
                    equations[max(unknowns)] = unknowns, value
    solved: dict[int, Bit] = defaultdict(frozenset)  # a bit that means nothing has no origin
    for highest, (unknowns, value) in sorted(equations.items()):
        solved[highest] = reduce(xor, (solved[lower] for lower in unknowns - {highest}), value)
    return solved


def repack_kernel(target: Target, source: Format, result: Format) -> Kernel:
    """Rewrites `blocks` blocks and the headers of up to `target.row_tile(source, result)` rows."""
    solved, vectors = (
        origins(source, result),
        range(target.row_tile(source.rows, result.rows) // target.lanes),
    )
    windows = dict.fromkeys(window for window, _ in windows_of(result).values())

    def body(given: Parameters) -> list[Expr]:
        code, block = Statements(), tirx.Var("block", "int32")
        sides, declarations = [], []
        for format, side in ((source, "from"), (result, "to")):
            pointers = [given[f"{side}_blocks"], given[f"{side}_header"]]
            groups = given["rows"] // format.rows
            buffers, address = addresses(format, code.let, pointers, given[f"{side}_stride"], groups, block)
            sides.append(BlockMemory(format, target.lanes, code.let, address))
            declarations += buffers
        movers = [Mover(sides[0], vector, target.primitives) for vector in vectors]
        for window in windows:
            lanes = [
                tuple(solved[8 * byte + bit] for byte in word for bit in range(8)) for word in window.words
            ]
            for store in sides[1].stores(
                window, [[mover.lane(bits, False) for bits in lanes] for mover in movers]
            ):
                code.pending.append(store)
        return [*declarations, tirx.For(block, 0, given["blocks"], tirx.ForKind.SERIAL, code.take())]

    parameters = (
        "const void *from_header, const void *from_blocks, int64_t from_stride, "
        "void *to_header, void *to_blocks, int64_t to_stride, int32_t rows, int32_t blocks"
    )
    return Kernel("repack", parameters, [body])
