"""The state that a model and its sequences have in common."""

import os
import threading
import weakref

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.model.engine import Engine, Pools

CLOSED = "the model is closed; load it again"


class Shared:
    """An engine, the threads that run it, and the lock under which callers take turns."""

    def __init__(self, engine: Engine, pools: Pools, draft_engine: Engine | None = None) -> None:
        self.pools = pools
        self.lock = threading.RLock()
        self._engine: Engine | None = engine
        self._draft_engine = draft_engine
        _ALL.add(self)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RowloomError(CLOSED)
        return self._engine

    @property
    def draft_engine(self) -> Engine:
        if self._draft_engine is None:
            raise RowloomError(CLOSED)
        return self._draft_engine

    def close(self) -> None:
        self._engine = self._draft_engine = None
        for pool in self.pools:
            pool.close()


_ALL: "weakref.WeakSet[Shared]" = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one does not exist in a forked child. Contexts undo the step that it was in."""
    for shared in _ALL:
        shared.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
