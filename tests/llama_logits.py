"""llama.cpp's logits, from its library in a child process."""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p

import numpy as np


def llama_logits(model, tokens, context, prompt=None):
    """[tokens, vocabulary]. The first `prompt` tokens form one batch, and the others come one by one."""
    from outside import outside  # the child does without pytest

    folder = outside("LLAMA_CPP_BIN", "llama-perplexity").parent
    libraries = [path for place in (folder, folder.parent / "lib") for path in place.glob("libllama.so")]
    request = json.dumps([str(libraries[0]), str(model), tokens, context, prompt or len(tokens)])
    child = subprocess.run([sys.executable, __file__], input=request.encode(), capture_output=True)
    assert child.returncode == 0, child.stderr.decode(errors="replace")[-2000:]
    return np.frombuffer(child.stdout, np.float32).reshape(len(tokens), -1)


class Parameters(ctypes.Structure):
    """Room for the model's or the context's. The latter begin with n_ctx, n_batch and n_ubatch."""

    _fields_ = [("words", c_int32 * 256)]


class Batch(ctypes.Structure):
    _fields_ = [("count", c_int32), ("inputs", c_void_p * 5), ("wanted", c_char_p)]


def _evaluate(library, path, tokens, context_size, prompt):
    llama = ctypes.CDLL(library)

    def call(name, result, *arguments):
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    call("backend_init", None)
    defaults = call("model_default_params", Parameters)
    model = c_void_p(call("model_load_from_file", c_void_p, os.fsencode(path), defaults))
    assert model
    parameters = call("context_default_params", Parameters)
    parameters.words[:3] = [context_size] * 3
    context = c_void_p(call("init_from_model", c_void_p, model, parameters))
    call("set_n_threads", None, context, 1, 1)
    vocabulary = call("vocab_n_tokens", c_int32, c_void_p(call("model_get_vocab", c_void_p, model)))
    for part in [tokens[:prompt], *([token] for token in tokens[prompt:])]:
        ids = (c_int32 * len(part))(*part)
        batch = call("batch_get_one", Batch, ids, len(part))
        batch.wanted = b"\1" * len(part)
        assert call("decode", c_int32, context, batch) == 0
        logits = call("get_logits", POINTER(c_float), context)
        sys.stdout.buffer.write(ctypes.string_at(logits, 4 * len(part) * vocabulary))


if __name__ == "__main__":
    _evaluate(*json.load(sys.stdin))
