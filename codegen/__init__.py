"""Build, tune and measure kernel libraries, and write GGUF files."""
