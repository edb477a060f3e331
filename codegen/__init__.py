"""Build, tune and measure kernel libraries, and write GGUF files."""

from rowloom.codegen.library.builder import build

__all__ = ["build"]
