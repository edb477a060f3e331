"""A forward pass, recorded as operators on values. Nothing is computed until a `Plan` runs it."""

import ctypes
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.native.kv_cache import KvLayout
from rowloom.runtime.native.layer_memory import LayerMemory
from rowloom.runtime.native.operators import Operators
from rowloom.runtime.native.recurrent_state import RecurrentLayout

# A row for each of some positions, given also whether their sequence is past the graph's turning length.
PositionTable = Callable[[NDArray[np.float64], bool], NDArray[Any]]


@dataclass(eq=False)
class Buffer:
    """`width` floats for each token, or one `constant` row that all tokens share."""

    width: int
    constant: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Value:
    """Some columns of a buffer: `groups` runs of `width` floats, `pitch` floats apart, from `offset` on.

    Per-token operators treat each group, such as a head, as a row of its own.
    """

    graph: "Graph"
    buffer: Buffer
    width: int
    offset: int = 0
    groups: int = 1
    pitch: int = 0

    @property
    def size(self) -> int:
        return self.groups * self.width

    @property
    def dense(self) -> bool:
        return self.groups == 1 or self.pitch == self.width

    @property
    def whole(self) -> bool:
        return self.dense and self.size == self.buffer.width

    def __add__(self, other: "Value") -> "Value":
        return apply("add", self, other)

    def __mul__(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self if other == 1 else apply("scale", self, other)
        return apply("scale_by" if other.width == 1 else "multiply", self, other)

    def __getitem__(self, columns: slice) -> "Value":
        """These columns of each group. Nothing is copied."""
        start, stop, step = columns.indices(self.width)
        if step != 1 or stop <= start:
            raise ValueError(f"{columns} does not name consecutive columns among {self.width}")
        return replace(self, offset=self.offset + start, width=stop - start)

    def split(self, *widths: int) -> list["Value"]:
        return [self[sum(widths[:index]) :][:width] for index, width in enumerate(widths)]

    def grouped(self, width: int) -> "Value":
        """The same numbers, in groups of `width`."""
        if self.size % width:
            raise ValueError(f"{self.size} columns do not divide into groups of {width}")
        return replace(self.flat(), width=width, groups=self.size // width, pitch=width)

    def flat(self) -> "Value":
        """The groups end to end, as one row. They are copied if there are gaps between them."""
        source = self if self.dense else self.copy()
        return replace(source, width=self.size, groups=1, pitch=0)

    def copy(self) -> "Value":
        return apply("scale", self, 1.0)


@dataclass(eq=False)
class Node:
    """One use of an operator. `inputs` and `settings` go by the names in its declaration."""

    operator: str
    inputs: dict[str, Value]
    settings: dict[str, Any]
    results: list[Value]
    accumulates: Value | None = None  # it adds to this value, in place
    outputs_only: bool = False  # only the tokens that get logits need it

    def reads(self) -> Iterator[Value]:
        yield from self.inputs.values()
        if self.accumulates:
            yield self.accumulates


@dataclass(eq=False)
class Graph:
    library: ctypes.CDLL
    operators: Operators
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Buffer] = field(default_factory=list)  # which Python fills before each step
    for_every_token: set[Buffer] = field(default_factory=set)  # computed even for tokens that get no logits
    position_tables: dict[PositionTable, Value] = field(default_factory=dict)
    memories: dict[Hashable, Callable[[], LayerMemory]] = field(default_factory=dict)
    kv_layouts: dict[int, KvLayout] = field(default_factory=dict)  # by sliding window
    recurrent_layout: RecurrentLayout = field(default_factory=RecurrentLayout)
    # The position tables change when a sequence grows past this length, and all of it is evaluated again.
    turning_length: int | None = None
    # A token's result has the same bits in any batch of a prompt, wherever that starts and ends.
    batch_invariant: bool = True

    def empty(self, width: int) -> Value:
        return Value(self, Buffer(width), width)

    def constant(self, values: NDArray[np.float32]) -> Value:
        return Value(self, Buffer(values.size, values), values.size)

    def input(self, width: int) -> Value:
        """Rows that the caller writes through `Plan.array`."""
        value = self.empty(width)
        self.inputs.append(value.buffer)
        return value

    def by_position(self, table: PositionTable, width: int) -> Value:
        """Rows that depend on nothing but each token's position."""
        if table not in self.position_tables:
            self.position_tables[table] = self.input(width)
        return self.position_tables[table]

    def memory(self, key: Hashable, create: Callable[[], LayerMemory]) -> int:
        """The index of a memory that each sequence gets. Layers that give the same key share it."""
        self.memories.setdefault(key, create)
        return list(self.memories).index(key)

    def call(self, operator: str, width: int, /, **arguments: Any) -> Value:
        """Record an operator that has a driver. Its result has `width` columns."""
        inputs = {name: each.flat() for name, each in arguments.items() if isinstance(each, Value)}
        settings = {name: each for name, each in arguments.items() if name not in inputs and each is not None}
        self.nodes.append(Node(operator, inputs, settings, [self.empty(width)]))
        return self.nodes[-1].results[0]


def apply(operator: str, x: Value, *others: Value | float, width: int | None = None) -> Value:
    """Record a per-token operator, with its arguments in their declared order.

    The result has the shape of `x`, unless `width` gives that of its groups. Another argument may be as
    large as `x`, or as one of its groups, which then all take the same.
    """
    graph, declaration = x.graph, x.graph.operators[operator]
    width = width or x.width
    names = [name for name in declaration.fields if declaration.role(name) != "output"]
    if len(names) != 1 + len(others):
        raise TypeError(f"{operator} takes {', '.join(names)}, but got {1 + len(others)} arguments")
    inputs, settings = {}, {}
    for name, argument in zip(names, (x, *others), strict=True):
        if not isinstance(argument, Value):
            settings[name] = argument
        elif argument.groups in (1, x.groups) and (
            argument.width == width or declaration.role(name) == "table"
        ):
            inputs[name] = argument
        elif argument.size == x.groups * width:
            inputs[name] = argument.grouped(width)
        else:
            raise ValueError(f"{operator} got {argument.size} columns as {name}, for {x.groups} x {width}")
    result = graph.empty(x.groups * width)
    graph.nodes.append(Node(operator, inputs, settings, [result.grouped(width) if x.groups > 1 else result]))
    return graph.nodes[-1].results[0]
