#!/bin/sh
# Run an unmodified llama.cpp, from PATH, on rowloom's kernels: llama_cpp.sh MODEL.gguf [llama-bench's options]
set -e
model=$1
shift

exec codegen exec -m "$model" --require -- llama-bench -m "$model" "$@"
