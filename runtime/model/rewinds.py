"""Lets threads share one context: each one's `evaluate` continues from its own last `rewind`."""

import threading
from weakref import WeakKeyDictionary

from rowloom.runtime.model.context import Context


class PendingRewinds:
    """The tokens that each thread has rewound to, until it continues from them or looks at the context."""

    def __init__(self) -> None:
        self._tokens: WeakKeyDictionary[threading.Thread, list[int]] = WeakKeyDictionary()

    def note(self, context: Context) -> None:
        self._tokens[threading.current_thread()] = context.tokens.copy()

    def forget_own(self) -> None:
        self._tokens.pop(threading.current_thread(), None)

    def resume(self, context: Context) -> None:
        """Put back the tokens that this thread rewound to, if another has changed them."""
        if not self._tokens:
            return
        if (own := self._tokens.pop(threading.current_thread(), None)) is not None:
            context.replace_tokens(own)
            return
        # This thread carries on for any that rewound to just these tokens.
        for thread, tokens in list(self._tokens.items()):
            if tokens == context.tokens:
                self._tokens.pop(thread, None)
