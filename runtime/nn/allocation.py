"""Decides which buffers share memory, so that a batch's activations stay few and warm."""

from collections.abc import Mapping, Sequence

from rowloom.runtime.memory import CACHE_LINE
from rowloom.runtime.nn.graph import Buffer, Graph, Node, Value

FLOAT = 4


def _row_stride(buffer: Buffer) -> int:
    """An odd number of cache lines, so that a column's rows spread over the cache's sets."""
    return (-(-buffer.width * FLOAT // CACHE_LINE) | 1) * CACHE_LINE


def work_in_place(
    graph: Graph, nodes: Sequence[Node], results: Sequence[Value]
) -> tuple[list[Node], dict[Buffer, Buffer]]:
    """Let each result overwrite an input that nothing reads afterwards.

    Returns the operations, and for each buffer that they write its origin: the first buffer in its memory.
    """
    last_use = {value.buffer: node for node in nodes for value in node.reads()}
    for kept in (*graph.inputs, *(value.buffer for value in results)):
        last_use.pop(kept, None)

    ordered: list[Node] = []
    origins: dict[Buffer, Buffer] = {}
    for node in nodes:
        overwritten = _overwritable(graph, node, last_use)
        if node.accumulates and not overwritten:
            copy = graph.empty(node.accumulates.width)
            source = {"x": node.accumulates}
            ordered.append(Node("scale", source, {"factor": 1.0}, [copy], outputs_only=node.outputs_only))
            node.accumulates = copy
            overwritten = origins[copy.buffer] = copy.buffer
        for value in node.results:
            origins[value.buffer] = origins[overwritten] if overwritten else value.buffer
        ordered.append(node)
    return ordered, origins


def _overwritable(graph: Graph, node: Node, last_use: Mapping[Buffer, Node]) -> Buffer | None:
    declaration = graph.operators[node.operator]
    if declaration.division == "driver":
        candidates = [node.accumulates] if node.accumulates else []
    else:
        candidates = [value for name, value in node.inputs.items() if declaration.role(name) == "input"]
    for value in candidates:
        read_once = sum(other.buffer is value.buffer for other in node.reads()) == 1
        fits = value.whole and value.size == node.results[0].size and value.buffer.constant is None
        if fits and read_once and last_use.get(value.buffer) is node:
            return value.buffer
    return None


def place_buffers(
    chains: Sequence[Sequence[Node]], origins: Mapping[Buffer, Buffer], kept: set[Buffer], elsewhere: Buffer
) -> dict[Buffer, range]:
    """Where each origin but `elsewhere` lies in one block of memory, in bytes for each token of the batch.

    Threads are anywhere within a chain at once, so memory changes hands only between chains.
    """
    used = [
        dict.fromkeys(
            origins[value.buffer]
            for node in chain
            for value in (*node.reads(), *node.results)
            if origins.get(value.buffer, elsewhere) is not elsewhere
        )
        for chain in chains
    ]
    last_chain = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    places: dict[Buffer, range] = {}
    live: list[Buffer] = []
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in places:
                places[buffer] = _first_gap([places[other] for other in live], _row_stride(buffer))
                live.append(buffer)
        live = [buffer for buffer in live if last_chain[buffer] > index or buffer in kept]
    return places


def _first_gap(taken: Sequence[range], size: int) -> range:
    start = 0
    for other in sorted(taken, key=lambda place: place.start):
        if other.start - start >= size:
            break
        start = other.stop
    return range(start, start + size)
