"""What the sequences of one model share: the weights, the plan and the threads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.architectures import architecture_of
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.context import Context
from rowloom.runtime.model.head_plan import HeadPlan
from rowloom.runtime.native.abi import FEW_TOKENS
from rowloom.runtime.native.kernels import Kernels
from rowloom.runtime.native.program import Segment
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.hyperparameters import Hyperparameters
from rowloom.runtime.nn.network import Network
from rowloom.runtime.nn.plan import Plan
from rowloom.runtime.nn.position_rows import PositionRows
from rowloom.runtime.nn.weights import WeightStore


class Pools(NamedTuple):
    generation: ThreadPool
    prompt: ThreadPool


class Request(NamedTuple):
    """Tokens to append to a context. The last `outputs` of them get logits."""

    context: Context
    ids: list[int]
    outputs: int


class Engine:
    """It checks nothing about tokens, and runs one call at a time.

    Two engines of one file, without a head, have the same memories, so each can continue the other's
    contexts.
    """

    def __init__(
        self,
        file: GgufFile,
        weights: WeightStore,
        kernels: Kernels,
        context: int | None,
        batch: int,
        with_head: bool = False,
    ) -> None:
        """Lay out the model. It can run once `weights` are filled.

        `with_head` also lays out the file's prediction head, if it has one.
        """
        describe = architecture_of(file)
        sizes = Hyperparameters(file, context)
        network = Network(sizes, weights, kernels, with_head)
        logits = describe(network)
        sizes.refuse_unread()
        weights.refuse_unused()

        graph = network.graph
        self.context, self.trained_context = sizes.context, sizes.trained_context
        self.vocabulary, self.turning_length = network.vocabulary, graph.turning_length
        self.batch_invariant = graph.batch_invariant and graph.turning_length is None
        head = network.head
        self.plan = Plan(graph, logits, min(batch, sizes.context), kept=head.store.results if head else ())
        self.head = HeadPlan(head, network.ids) if head else None
        graph.nodes.clear()  # they refer back to the graph, and the cycle would keep the weights past `close`
        self._weights = weights.held  # not the store or the sizes, which keep the file's long vocabulary
        self._memory_factories = list(graph.memories.values())
        self._most_segments = graph.operators.most_segments
        self._ids = self.plan.array(network.ids).view(np.int32)[:, 0]
        self._position_rows = [
            PositionRows(table, self.plan.array(rows)) for table, rows in graph.position_tables.items()
        ]

    def new_context(self) -> Context:
        return Context([create() for create in self._memory_factories])

    def evaluate(self, pools: Pools, requests: Sequence[Request]) -> NDArray[np.float32]:
        """The logits of all requests, one after another. No two requests may name the same context."""
        logits = np.empty((sum(request.outputs for request in requests), self.vocabulary), np.float32)
        address = logits.ctypes.data
        for parts in self._steps(requests):
            self._step(pools, parts, address)
            address += logits.strides[0] * sum(part.outputs for part in parts)
        for context, ids, outputs in requests:
            if outputs < len(ids):
                context.checkpoint()
        return logits

    def _steps(self, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Cut the requests into steps. Tokens that a context's memories lack go before its new ones."""
        parts: list[Request] = []
        room = self.plan.batch
        for context, new_ids, outputs in requests:
            final_length = len(context.tokens) + len(new_ids)
            turned = self.turning_length is not None and final_length > self.turning_length
            context.restore(context.evaluated if turned == context.turned else 0)
            context.turned = turned
            ids, start = context.tokens[context.evaluated :] + new_ids, 0
            while start < len(ids):
                end = min(start + room, len(ids))
                wanted = max(0, end - max(start, len(ids) - outputs))
                parts.append(Request(context, ids[start:end], wanted))
                room, start = room - (end - start), end
                if not room or len(parts) == self._most_segments:
                    yield parts
                    parts, room = [], self.plan.batch
        if parts:
            yield parts

    def _step(self, pools: Pools, parts: Sequence[Request], logits: int) -> None:
        segments, row = [], 0
        for context, ids, outputs in parts:
            position, count = context.evaluated, len(ids)
            self._ids[row : row + count] = ids
            for rows in self._position_rows:
                rows.fill(row, position, count, context.turned)
            segments.append(Segment(position, count, outputs, context.begin_step(count, not outputs)))
            row += count
        self.plan.run(pools.generation if row <= FEW_TOKENS else pools.prompt, segments, logits)
        for part in parts:
            part.context.end_step(part.ids)
