"""A graph with its memory: laid out once, then run in one native call for each batch."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.memory import CACHE_LINE, reserve
from rowloom.runtime.native.abi import Weights
from rowloom.runtime.native.program import Operation, Program, Segment
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.allocation import share_memory
from rowloom.runtime.nn.fusion import optimize
from rowloom.runtime.nn.graph import Buffer, Graph, Node, Value

FLOAT = 4
SMALLEST_HUGE = 1 << 18  # bytes that are worth a huge page


class Plan:
    """Computes `result` into the caller's memory. `kept` values can be read through `array` after a step."""

    def __init__(self, graph: Graph, result: Value, batch: int, kept: Sequence[Value] = ()) -> None:
        self.batch = batch
        self._operators = graph.operators
        results = [result, *kept]
        self.nodes, self._places = share_memory(graph, optimize(graph, results), results)
        self._arrays: dict[Buffer, NDArray[np.float32]] = {}
        self._result = self._places[result.buffer]
        self._result_rows: list[tuple[Any, int]] = []  # each structure that points into it, and how far
        chains = self._chains()
        operations = [
            Operation(node.operator, self._arguments(node), node.outputs_only, chains.get(node, 0))
            for node in self.nodes
        ]
        self._program = Program(graph.library, graph.operators, operations, batch)

    def array(self, value: Value) -> NDArray[np.float32]:
        """[batch, width]: the rows of an input, or of a kept value for the tokens that got logits."""
        return self._memory(value.buffer)[:, value.offset : value.offset + value.size]

    def run(self, pool: ThreadPool, segments: Sequence[Segment], result: int) -> None:
        """`result` is the address of a dense row for each token that gets logits."""
        for rows, offset in self._result_rows:
            rows.data = result + offset
        self._program.run(pool, segments)

    def _chains(self) -> dict[Node, int]:
        """For the first of some consecutive per-token operations, how many follow it."""
        chains: dict[Node, int] = {}
        first = None
        for node in self.nodes:
            division = self._operators[node.operator].division
            wide = node.results[0].width > self._operators.columns_per_item
            if division == "driver" or (division == "columns" and wide):
                first = None
            elif first and first.outputs_only == node.outputs_only:
                chains[first] += 1
            else:
                first, chains[node] = node, 0
        return chains

    def _arguments(self, node: Node) -> Any:
        settings = {name: _native(setting) for name, setting in node.settings.items()}
        arguments = self._operators.arguments(node.operator, **settings)
        for name, value in node.inputs.items():
            self._point(getattr(arguments, name), value)
        several = isinstance(arguments.y, ctypes.Array)
        for index, value in enumerate(node.results):
            self._point(arguments.y[index] if several else arguments.y, value)
        return arguments

    def _point(self, rows: Any, value: Value) -> None:
        buffer, offset = value.buffer, FLOAT * value.offset
        rows.width, rows.groups = value.width, value.groups
        rows.group_stride = FLOAT * value.pitch if value.groups > 1 else 0
        if buffer.constant is not None:
            rows.data = buffer.constant.ctypes.data + offset
        elif self._places.get(buffer) is self._result:
            rows.stride = FLOAT * buffer.width
            self._result_rows.append((rows, offset))
        else:
            memory = self._memory(buffer)
            rows.data, rows.stride = memory.ctypes.data + offset, memory.strides[0]

    def _memory(self, buffer: Buffer) -> NDArray[np.float32]:
        place = self._places.get(buffer, buffer)
        if place not in self._arrays:
            lines = -(-place.width * FLOAT // CACHE_LINE) | 1  # odd, to spread over the cache's sets
            stride = FLOAT * place.width if buffer not in self._places else lines * CACHE_LINE
            size = self.batch * stride
            memory = reserve(size, "a batch's activations", "use a smaller batch", size >= SMALLEST_HUGE)
            self._arrays[place] = memory.view(np.float32).reshape(self.batch, -1)
        return self._arrays[place]


def _native(setting: object) -> object:
    if isinstance(setting, list):
        return [_native(each) for each in setting]
    if isinstance(setting, Tensor):
        return Weights.of(setting)
    return setting.ctypes.data if isinstance(setting, np.ndarray) else setting
