"""A list of operations that all threads walk in one native call."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from rowloom.runtime.memory import reserve
from rowloom.runtime.native.operators import Operators
from rowloom.runtime.native.thread_pool import ThreadPool


class Operation(NamedTuple):
    operator: str
    arguments: Any  # from `Operators.arguments`
    outputs_only: bool = False  # its rows hold only the tokens that get logits
    chained: int = 0  # per-token operations after it that run in the same parallel-for


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. The last `outputs` of them get logits."""

    position: int
    tokens: int
    outputs: int
    memories: int = 0  # the address of the sequence's table of memories


class Program:
    """For steps of up to `batch` tokens. Callers answer for every shape and address in the operations."""

    def __init__(
        self, library: ctypes.CDLL, operators: Operators, operations: Sequence[Operation], batch: int
    ) -> None:
        structures = operators.structures
        self._arguments = [operation.arguments for operation in operations]
        self._operations = (structures["step_operation"] * len(operations))()
        needed, shared_size, self._scratch_size = structures["step_workspace"](), 0, 0
        for entry, operation in zip(self._operations, operations, strict=True):
            entry.kind = operators[operation.operator].kind
            entry.arguments = ctypes.addressof(operation.arguments)
            entry.outputs_only, entry.chained = operation.outputs_only, operation.chained
            library.rowloom_step_workspace(ctypes.byref(entry), batch, ctypes.byref(needed))
            shared_size = max(shared_size, needed.shared)
            self._scratch_size = max(self._scratch_size, needed.scratch)

        self._shared = reserve(shared_size, "a batch's activations", "use a smaller batch")
        segments = (structures["step_segment"] * operators.most_segments)()
        self._segments = list(segments)
        self._step = structures["rowloom_step"](
            operations=ctypes.addressof(self._operations),
            operation_count=len(operations),
            segments=ctypes.addressof(segments),
            shared=self._shared.ctypes.data,
        )
        self._step_address = ctypes.addressof(self._step)
        self._run_step = library.rowloom_run_step

    def run(self, pool: ThreadPool, segments: Sequence[Segment]) -> None:
        tokens = outputs = 0
        for index, segment in enumerate(segments):
            entry = self._segments[index]
            entry.position, entry.tokens, entry.outputs, entry.memories = segment
            entry.row, entry.output_row = tokens, outputs
            tokens += segment.tokens
            outputs += segment.outputs
        self._step.segment_count, self._step.tokens, self._step.outputs = len(segments), tokens, outputs
        pool.reserve(self._scratch_size)
        pool.wake()
        self._run_step(pool.pointer, self._step_address)
