"""Rewrites a recorded graph into fewer, larger operations, and finds those that few tokens need."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rowloom.runtime.nn.graph import Buffer, Graph, Node, Value


def optimize(graph: Graph, results: Sequence[Value]) -> list[Node]:
    """The operations that compute `results`, in order. The results hold only the tokens that get logits."""
    nodes = _needed(graph.nodes, results)
    fuser = _Fuser(graph, nodes, results)
    nodes = _needed([fuser.fuse(node) for node in nodes], results)
    _mark_outputs_only(graph, nodes)
    return _select_outputs(graph, _merge_projections(graph, nodes))


def _needed(nodes: Sequence[Node], results: Sequence[Value]) -> list[Node]:
    wanted, kept = {value.buffer for value in results}, []
    for node in reversed(nodes):
        if any(value.buffer in wanted for value in node.results):
            wanted.update(value.buffer for value in node.reads())
            kept.append(node)
    return kept[::-1]


class _Fuser:
    """Folds the producers of a node's inputs into the node. Unread producers are dropped later."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        self._operators = graph.operators
        self._readers = Counter(value.buffer for node in nodes for value in node.reads())
        self._readers.update(value.buffer for value in results)
        self._producers: dict[Buffer, Node] = {}

    def fuse(self, node: Node) -> Node:
        fused = None
        if node.operator == "project":
            fused = self._with_norm(node)
        elif node.operator == "add":
            x, other = node.inputs.values()
            fused = self._added_to(x, other, node) or self._added_to(other, x, node)
        elif self._operators[node.operator].is_gate:
            fused = self._gated(node)
        result = fused or replace(node)
        self._producers[node.results[0].buffer] = result
        return result

    def _producer(self, value: Value) -> Node | None:
        return self._producers.get(value.buffer) if value.whole and value.groups == 1 else None

    def _sole_producer(self, value: Value) -> Node | None:
        return self._producer(value) if self._readers[value.buffer] == 1 else None

    def _with_norm(self, node: Node) -> Node | None:
        """A projection normalises its input while it quantises it. Experts would do so once for each slot."""
        norm = self._producer(node.inputs["x"])
        if not norm or norm.operator != "rms_norm" or norm.results[0].groups > 1 or "ids" in node.inputs:
            return None
        weight = norm.inputs["weight"]
        if weight.buffer.constant is None or not weight.whole:
            return None
        settings = {"norm": weight.buffer.constant, "epsilon": norm.settings["epsilon"]}
        return replace(node, inputs={"x": norm.inputs["x"]}, settings=node.settings | settings)

    def _gated(self, node: Node) -> Node | None:
        if node.results[0].groups > 1:
            return None
        gate, up = (self._sole_producer(value) for value in node.inputs.values())
        if not gate or not up or not _is_plain(gate) or not _is_plain(up) or _source(gate) != _source(up):
            return None
        settings = _joined(gate, up) | {"gated": True, "gate": self._operators[node.operator].kind}
        return replace(gate, settings=settings, results=node.results * 2)

    def _added_to(self, x: Value, branch: Value, node: Node) -> Node | None:
        source = self._sole_producer(branch)
        if not source or x.groups > 1 or x.width != branch.width:
            return None
        if _is_plain(source) and "ids" not in source.inputs:
            settings = source.settings | {"accumulate": True}
            return replace(source, settings=settings, results=node.results, accumulates=x)
        if source.operator == "weighted_sum" and source.results[0].groups == 1:
            start = source.inputs["start"].buffer.constant
            if start is not None and not start.any():
                return replace(source, inputs=source.inputs | {"start": x}, results=node.results)
        return None


def _is_plain(node: Node) -> bool:
    return node.operator == "project" and not node.settings.get("gated") and not node.accumulates


def _source(projection: Node) -> object:
    """Equal for projections that multiply the same activations."""
    settings = projection.settings
    return (*projection.inputs.values(), id(settings.get("norm")), settings.get("epsilon"))


def _joined(first: Node, second: Node) -> dict[str, object]:
    """The settings of one projection with the matrices of both."""
    settings = dict(first.settings)
    for name in ("count", "w", "bias", "expert_stride"):
        settings[name] = first.settings[name] + second.settings[name]
    return settings


def _mark_outputs_only(graph: Graph, nodes: Sequence[Node]) -> None:
    """An operation must compute every token only if some layer's memory depends on its result."""
    for_every_token = set(graph.for_every_token)
    for node in reversed(nodes):
        declaration = graph.operators[node.operator]
        node.outputs_only = not declaration.every_token and node.results[0].buffer not in for_every_token
        histories = [value for name, value in node.inputs.items() if declaration.role(name) == "history"]
        for_every_token.update(value.buffer for value in (histories if node.outputs_only else node.reads()))


def _merge_projections(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Projections of one input, such as Q, K and V, share its quantisation and a parallel-for."""
    most = graph.operators["project"].fields["w"]["count"]
    first_of: dict[object, Node] = {}
    merged = []
    for node in nodes:
        if _is_plain(node) and "ids" not in node.inputs:
            key = _source(node), node.outputs_only
            if (first := first_of.get(key)) and len(first.results) < most:
                first.settings, first.results = _joined(first, node), first.results + node.results
                continue
            first_of[key] = node
        merged.append(node)
    return merged


def _select_outputs(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Where an operation for few tokens reads rows of all tokens, copy out the rows that it needs."""
    for_every_token = set(graph.inputs)
    selections: dict[Buffer, Buffer] = {}
    ordered: list[Node] = []

    def selected(value: Value) -> Value:
        buffer = value.buffer
        if buffer not in for_every_token:
            return value
        if buffer not in selections:
            rows, copy = Value(graph, buffer, buffer.width), graph.empty(buffer.width)
            ordered.append(Node("select_outputs", {"x": rows}, {}, [copy], outputs_only=True))
            selections[buffer] = copy.buffer
        return replace(value, buffer=selections[buffer])

    for node in nodes:
        if node.outputs_only:
            role = graph.operators[node.operator].role
            node.inputs = {
                name: x if role(name) == "history" else selected(x) for name, x in node.inputs.items()
            }
            node.accumulates = node.accumulates and selected(node.accumulates)
        else:
            for_every_token.update(value.buffer for value in node.results)
        ordered.append(node)
    return ordered


def chain(graph: Graph, nodes: Sequence[Node]) -> list[list[Node]]:
    """Group consecutive per-token operations, which need no barrier between them. Others stand alone."""
    chains: list[list[Node]] = []
    is_open = False
    for node in nodes:
        division = graph.operators[node.operator].division
        shares_columns = division == "columns" and node.results[0].width > graph.operators.columns_per_item
        by_token = division != "driver" and not shares_columns
        if by_token and is_open and chains[-1][0].outputs_only == node.outputs_only:
            chains[-1].append(node)
        else:
            chains.append([node])
        is_open = by_token
    return chains
