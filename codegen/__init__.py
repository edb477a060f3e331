"""Build, tune and measure kernel libraries, and write GGUF files."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rowloom.codegen.library.builder import build

__all__ = ["build"]


def __getattr__(name: str) -> Any:
    """Late, so that `__main__` runs before NumPy loads."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.library.builder"), name)
