"""The sizes that the kernels share with the C around them. Nothing here needs TVM."""

CHUNK = 16  # tokens that the chunked form takes at once; its work for each token grows with it
STRIP = 32  # value channels of a state that kernels take at once: 16 KB with keys of 128
MAX_KEY_SIZE = 256
KEY_STRIDE = MAX_KEY_SIZE + 16  # floats between a chunk's keys, which spreads them over the cache's sets
MAX_TAPS = 8
LOGGED_TOKENS = 48  # whose inputs a sequence keeps; runtime/native/recurrent_state.py explains the number
