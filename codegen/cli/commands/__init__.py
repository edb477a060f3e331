"""The commands of `codegen`, one module each."""
