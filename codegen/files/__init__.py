"""Rewriting GGUF files as streams of rows."""
