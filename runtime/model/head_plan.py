"""Runs a model's prediction head, one token at a time, past the end of a context."""

import ctypes
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.model.context import Context
from rowloom.runtime.native.program import Segment
from rowloom.runtime.native.recurrent_state import RecurrentState
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.graph import Value
from rowloom.runtime.nn.plan import Plan
from rowloom.runtime.nn.position_rows import PositionRows
from rowloom.runtime.nn.prediction_head import PredictionHead

Row = NDArray[np.float32]


class HeadPlan:
    """What it writes to a KV cache lies past the context's tokens, where the model's step writes its own."""

    def __init__(self, head: PredictionHead, ids: Value) -> None:
        graph = head.graph_for_guesses()
        self._plan = plan = Plan(graph, head.logits, 1, kept=[head.hidden])
        self._ids = plan.array(ids).view(np.int32)
        self._hidden_before, self._hidden = plan.array(head.hidden_before)[0], plan.array(head.hidden)[0]
        self._position_rows = [
            PositionRows(table, plan.array(rows)) for table, rows in graph.position_tables.items()
        ]
        self._vocabulary: int = head.logits.width
        self._cache: int = head.store.settings["cache"]
        self._state: int = head.delay.settings["memory"]
        self._log_offset: int = head.delay.settings["log_offset"]
        self._memories = (ctypes.c_void_p * len(graph.memories))()

    def last_hidden(self, context: Context) -> Row | None:
        """The model's hidden state for the context's last token, unless that has to be evaluated again."""
        if not 0 < context.evaluated == len(context.tokens):
            return None
        state = cast(RecurrentState, context.memories[self._state])
        return state.logged(self._log_offset, self._hidden.size, context.evaluated - 1)

    def run(self, pool: ThreadPool, context: Context, depth: int, token: int, hidden: Row) -> tuple[Row, Row]:
        """The logits and the hidden state after a token that lies `depth` past the context's end.

        The tokens in between must have been run already. `hidden` is that of the one before.
        """
        position, logits = context.evaluated + depth, np.empty(self._vocabulary, np.float32)
        self._ids[:], self._hidden_before[:] = token, hidden
        for rows in self._position_rows:
            rows.fill(0, position, 1, context.turned)
        self._memories[self._cache] = context.memories[self._cache].prepare(context.evaluated, depth + 1)
        self._plan.run(pool, [Segment(position, 1, 1, ctypes.addressof(self._memories))], logits.ctypes.data)
        return logits, self._hidden.copy()
