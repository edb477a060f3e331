"""Load a kernel library and run GGUF models with it."""
