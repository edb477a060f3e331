"""Rewrites of lowered code that find their buffer by its name."""

from collections.abc import Callable
from typing import Any

import tvm_ffi


def rewritten(body: Any, node_type: type, rewrite: Callable[[Any], Any], sought: str) -> Any:
    """Replace each node of a type by `rewrite(node)`, which gives None for a node that it is not for.

    It must be for some node: otherwise a renamed tensor would silently give a wrong kernel, or a slow one.
    """
    found = False

    def visit(node: Any) -> Any:
        nonlocal found
        replacement = rewrite(node)
        found |= replacement is not None
        return node if replacement is None else replacement

    result = tvm_ffi.structural_map(body, (node_type, visit))
    if not found:
        raise LookupError(f"the kernel has no {sought} to rewrite")
    return result
