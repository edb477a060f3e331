"""A weight's first product, while other threads and forked children use it too: ggml_threads.py LIBRARY"""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
from ggml_calls import Q8_0, Context, Ggml, assert_close

ROWS, COLS, COPIES, ROUNDS = 64, 1024, 64, 12

random = np.random.default_rng(0)
ggml = Ggml(sys.argv[1])
part = gguf.quants.quantize(random.normal(size=(ROWS, COLS)).astype("f"), Q8_0)
stored = np.tile(part, (COPIES, 1))
x = random.normal(size=(1, COLS)).astype("f")
expected = np.tile(x @ gguf.quants.dequantize(part, Q8_0).T, COPIES)


def multiply(w, context, threads=1):
    assert_close(context.compute(context.mul_mat(w, context.put(x)), threads=threads), expected, 0.02)


def read_back(w):
    copy = np.zeros_like(stored)
    ggml.call("backend_tensor_get", w, copy.ctypes.data, 0, copy.size)
    assert (copy == stored).all()


def check_contexts_at_once():
    contexts = [Context(ggml), Context(ggml)]
    with ThreadPoolExecutor(3) as pool:
        for _ in range(ROUNDS):
            w = ggml.load_weight(stored)
            jobs = [pool.submit(multiply, w, context, 2 + i) for i, context in enumerate(contexts)]
            for job in [*jobs, pool.submit(read_back, w)]:
                job.result()


def check_forks():
    w, done = ggml.load_weight(stored), threading.Event()

    def repack_again_and_again():
        while not done.is_set():
            context = Context(ggml)
            ggml.call("backend_tensor_set", w, stored.ctypes.data, 0, 34)
            multiply(w, context)
            context.free()

    busy = threading.Thread(target=repack_again_and_again, daemon=True)
    busy.start()
    for _ in range(ROUNDS):
        if (child := os.fork()) == 0:
            signal.alarm(100)
            multiply(w, Context(ggml))
            read_back(w)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    done.set()
    busy.join()


check_forks()
check_contexts_at_once()
