"""Decides which buffers share memory, so that a batch's activations stay few and warm."""

from collections import defaultdict
from collections.abc import Sequence

from rowloom.runtime.nn.graph import Buffer, Graph, Node, Value


def share_memory(
    graph: Graph, nodes: Sequence[Node], results: Sequence[Value]
) -> tuple[list[Node], dict[Buffer, Buffer]]:
    """The operations, and for each buffer that they write, the buffer whose memory it takes.

    Inputs keep their memory to themselves, and a result shares it only with what it overwrites in place.
    """
    last_use = {value.buffer: node for node in nodes for value in node.reads()}
    for kept in (*graph.inputs, *(value.buffer for value in results)):
        last_use.pop(kept, None)

    ordered: list[Node] = []
    origins: dict[Buffer, Buffer] = {}  # the first of each run of buffers that overwrite one another
    for node in nodes:
        overwritten = _overwritable(graph, node, last_use)
        if node.accumulates and not overwritten:
            copy = graph.empty(node.accumulates.width)
            ordered.append(
                Node("scale", {"x": node.accumulates}, {"factor": 1.0}, [copy], None, node.outputs_only)
            )
            node.accumulates = copy
            overwritten = origins[copy.buffer] = copy.buffer
        for value in node.results:
            origins[value.buffer] = origins[overwritten] if overwritten else value.buffer
        ordered.append(node)
    places = _reuse(ordered, origins, {origins[value.buffer] for value in results})
    return ordered, {buffer: places[origin] for buffer, origin in origins.items()}


def _overwritable(graph: Graph, node: Node, last_use: dict[Buffer, Node]) -> Buffer | None:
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


def _reuse(nodes: Sequence[Node], origins: dict[Buffer, Buffer], apart: set[Buffer]) -> dict[Buffer, Buffer]:
    """Only buffers of one width share memory: a token's row then overlaps no other token's, so the
    operations of a chain need no barrier between them."""
    ends = {
        origins[value.buffer]: node
        for node in nodes
        for value in (*node.reads(), *node.results)
        if value.buffer in origins
    }
    ending: dict[Node, list[Buffer]] = defaultdict(list)
    for origin, node in ends.items():
        ending[node].append(origin)

    places = {origin: origin for origin in apart}
    free: dict[int, list[Buffer]] = defaultdict(list)
    for node in nodes:
        for origin in (origins[value.buffer] for value in node.results):
            if origin not in places:
                places[origin] = free[origin.width].pop() if free[origin.width] else origin
        for origin in ending[node]:
            if origin not in apart:
                free[origin.width].append(places[origin])
    return places
