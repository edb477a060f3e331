"""Stored weights as tensors that exist in no memory.

Tensor expressions read `codes`, `scales` and `biases` as if a matrix had been decoded. Once the schedule has
made every index but the block's a constant, each load becomes the code that decodes that vector.
`formats/definition.py` says what that code must compute, and `codegen check` holds it to that.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from rowloom.schedules.decode.decoder import Decoder
from rowloom.schedules.decode.moves import Mover
from rowloom.schedules.decode.windows import BlockMemory, addresses
from rowloom.schedules.formats import Format
from rowloom.schedules.targets import Target
from rowloom.schedules.tiles.operands import OperandLayout, zero_code
from rowloom.schedules.tir.lowering import Parameters
from rowloom.schedules.tir.vectors import Expr, Statements

# Of a kernel that reads stored weights: the first group's header and blocks, and the groups from there on.
PARAMETERS = "const void *header, const void *stored, int64_t stride, int32_t groups"


def decoding(target: Target, format: Format, operands: OperandLayout) -> Callable[[Any, Parameters], Any]:
    """A `Stage.expand` for codes[block, run, 0, vector, step, lane] and scales[block, run, vector, lane]."""

    def expand(body: Any, given: Parameters) -> Any:
        code = Statements()
        address: list[Callable[..., Any]] = []
        # Columns that share what was loaded. Many vectors' worth would outgrow the registers.
        span = operands.run if format.rows > target.lanes else format.columns

        @cache
        def memory(_: int) -> BlockMemory:
            return BlockMemory(format, target.lanes, code.let, address[0])

        @cache
        def decoder(vector: int, part: int) -> Decoder:
            return Decoder(Mover(memory(part), vector, target.primitives), zero_code(target, format))

        def decode(load: Any) -> Expr:
            name = load.source.name
            if name not in ("codes", "scales", "biases"):
                return load
            block, run, *rest = load.indices
            if not address:
                pointers = [given["stored"], given["header"]]
                buffers, found = addresses(
                    format, code.let, pointers, given["stride"], given["groups"], block
                )
                code.pending += buffers
                address.append(found)
            column = int(run) * operands.run
            if name == "codes":
                return decoder(int(rest[1]), column // span).word(
                    operands.element, column + int(rest[2]) * operands.depth
                )
            formula = format.scheme.scale if name == "scales" else format.scheme.bias
            assert formula
            return decoder(int(rest[0]), column // span).evaluate(formula, column)

        decoded = tvm_ffi.structural_map(body, [(ir.TensorLoad, decode), (tirx.BufferStore, code.take)])
        if not address:
            raise LookupError(f"the kernel for {format.name} reads no tensor named codes, scales or biases")
        return decoded

    return expand
