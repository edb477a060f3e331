#!/bin/sh
# Run an unmodified llama.cpp, from PATH, on rowloom's kernels: llama_cpp.sh MODEL.gguf [llama-bench's options]
set -e
model=$1
shift

kernels=$(codegen build --adapter llama.cpp -m "$model")
LD_PRELOAD=$kernels/librowloom-llama.so llama-bench -m "$model" "$@"
