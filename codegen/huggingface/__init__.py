"""Reading a Transformers checkpoint as GGUF metadata and tensors."""
