"""A graph with its memory: laid out once, then run in one native call for each batch."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.gguf.tensor import Tensor
from rowloom.runtime.memory import reserve
from rowloom.runtime.native.abi import Weights
from rowloom.runtime.native.program import Operation, Program, Segment
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.allocation import FLOAT, place_buffers, work_in_place
from rowloom.runtime.nn.fusion import chain, optimize
from rowloom.runtime.nn.graph import Buffer, Graph, Node, Value


class Plan:
    """Computes `result` into the caller's memory. `kept` values can be read through `array` after a step."""

    def __init__(self, graph: Graph, result: Value, batch: int, kept: Sequence[Value] = ()) -> None:
        self.batch = batch
        self._operators = graph.operators
        results = [result, *kept]
        self.nodes, self._origins = work_in_place(graph, optimize(graph, results), results)
        chains = chain(graph, self.nodes)

        self._result = self._origins[result.buffer]
        self._result_rows: list[tuple[Any, int]] = []  # each structure that points into it, and how far
        self._arrays = {buffer: np.zeros((batch, buffer.width), np.float32) for buffer in graph.inputs}
        kept_origins = {self._origins[value.buffer] for value in kept}
        self._allocate(place_buffers(chains, self._origins, kept_origins, elsewhere=self._result))

        operations = [
            Operation(node.operator, self._arguments(node), node.outputs_only, len(links) - 1 - index)
            for links in chains
            for index, node in enumerate(links)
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

    def _allocate(self, places: Mapping[Buffer, range]) -> None:
        size = self.batch * max((place.stop for place in places.values()), default=0)
        memory = reserve(size, "a batch's activations", "use a smaller batch")
        for buffer, place in places.items():
            rows = memory[self.batch * place.start : self.batch * place.stop]
            self._arrays[buffer] = rows.view(np.float32).reshape(self.batch, -1)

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
        elif self._origins.get(buffer) is self._result:
            rows.stride = FLOAT * buffer.width
            self._result_rows.append((rows, offset))
        else:
            memory = self._memory(buffer)
            rows.data, rows.stride = memory.ctypes.data + offset, memory.strides[0]

    def _memory(self, buffer: Buffer) -> NDArray[np.float32]:
        return self._arrays[self._origins.get(buffer, buffer)]


def _native(setting: object) -> object:
    if isinstance(setting, list):
        return [_native(each) for each in setting]
    if isinstance(setting, Tensor):
        return Weights.of(setting)
    return setting.ctypes.data if isinstance(setting, np.ndarray) else setting
