"""What 64 cores would get, found by counting."""

import ctypes
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from remote_library import compile_program
from remote_weights import Routing
from rowloom.codegen.library.glue import TEMPLATES
from rowloom.runtime import Model, Tensor
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.native.abi import Weights
from rowloom.schedules.formats import FORMATS
from rowloom.schedules.formats.random_weights import random_weights
from tiny_gguf import write_gguf
from tiny_models import TOKENS, write_model

THREADS, KV_HEADS = 64, 4
PRODUCTS = 7  # queries, keys with values, the attention's output, the router, two of the experts, the logits
WIDTH, EXPERTS, EXPERT_ROWS, HEAD, VOCABULARY = 2048, 128, 768, 128, 4096
QWEN3_30B_A3B = {
    "block_count": 1,
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": 6144,
    "expert_feed_forward_length": EXPERT_ROWS,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "attention.head_count": 32,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
}
MATRICES = {
    "token_embd": (WIDTH, VOCABULARY),
    "blk.0.attn_q": (WIDTH, 32 * HEAD),
    "blk.0.attn_k": (WIDTH, KV_HEADS * HEAD),
    "blk.0.attn_v": (WIDTH, KV_HEADS * HEAD),
    "blk.0.attn_output": (32 * HEAD, WIDTH),
    "blk.0.ffn_gate_exps": (WIDTH, EXPERT_ROWS, EXPERTS),
    "blk.0.ffn_up_exps": (WIDTH, EXPERT_ROWS, EXPERTS),
    "blk.0.ffn_down_exps": (EXPERT_ROWS, WIDTH, EXPERTS),
}
NORMS = {"output_norm": WIDTH, "blk.0.attn_norm": WIDTH, "blk.0.ffn_norm": WIDTH}
NORMS |= {"blk.0.attn_q_norm": HEAD, "blk.0.attn_k_norm": HEAD}


class Counts(ctypes.Structure):
    _fields_ = [("visits", ctypes.c_int64), ("loops", ctypes.c_int64), ("items", ctypes.c_int64 * 1024)]


@contextmanager
def counting(kernels, pool):
    counts, pointer = Counts(), ctypes.c_void_p(pool.pointer)
    kernels.library.rowloom_pool_count(pointer, ctypes.byref(counts))
    try:
        yield counts
    finally:
        kernels.library.rowloom_pool_count(pointer, None)


@pytest.fixture(scope="module")
def qwen(kernels, tmp_path_factory):
    """One layer, with weights of zero and a smaller vocabulary."""
    kind = tensor_type("Q4_0")
    tensors = {f"{name}.weight": np.ones(size, np.float32) for name, size in NORMS.items()}
    tensors["blk.0.ffn_gate_inp.weight"] = np.zeros((EXPERTS, WIDTH), np.float32)
    for name, shape in MATRICES.items():
        tensors[f"{name}.weight"] = (kind.id, shape, bytes(kind.row_bytes(int(np.prod(shape)))))
    metadata = {"general.architecture": "qwen3moe", "tokenizer.ggml.model": "no_vocab"}
    metadata |= {f"qwen3moe.{key}": value for key, value in QWEN3_30B_A3B.items()}
    path = write_gguf(tmp_path_factory.mktemp("qwen") / "model.gguf", metadata, tensors)
    with Model.load(path, kernels, threads=THREADS) as model:
        yield model
    path.unlink()


@pytest.mark.parametrize("tokens", [1, 4, 16, 17, 512])
def test_a_step_of_a_large_expert_model_has_work_for_64_threads(qwen, kernels, tokens):
    qwen.rewind(0)
    qwen.evaluate([0] * 300, outputs=0)
    with counting(kernels, qwen._shared.pools.generation) as counts:
        qwen.evaluate([0] * tokens, outputs=tokens)
    items = sorted(counts.items[: counts.loops])
    # Storing a few keys and values in the cache is work for each KV head, and nothing to speak of.
    stores = [count for count in items if count % KV_HEADS == 0 and count < min(tokens, THREADS)]
    assert len(stores) <= 2
    # The rest has an item for each thread, but for norms and the like, which have one for each token.
    assert items[len(stores)] >= min(tokens, THREADS)
    assert sum(count >= THREADS for count in items) >= PRODUCTS + 1  # and attention


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_thread_multiplies_the_rows_that_it_repacked(kernels, tokens):
    """Of a dense matrix, and of each expert's."""
    rows, cols, experts, threads = 2048, 256, 3, 8
    library, size = kernels.library, ctypes.c_size_t
    data = random_weights(FORMATS["Q4_0"], experts * rows, cols, np.random.default_rng(0))
    stored = Tensor(data[: data.size // experts], "Q4_0", rows, cols)
    layout = kernels.fastest_layout(stored)
    stack = kernels.repack(Tensor(data, "Q4_0", experts * rows, cols), layout)
    w = ctypes.byref(Weights(layout.id, stack.data.ctypes.data, rows, cols, 0))
    x, ids = np.ones((tokens, cols), np.float32), np.tile(np.int32([2, 0]), (tokens, 1))
    routing = ctypes.byref(Routing(experts, stored.data.size, 2, ids.ctypes.data, 8, 0, 4 * rows))
    scratch = np.empty(library.rowloom_scratch_size(layout.id, cols, tokens), np.uint8)
    for ith in range(threads):
        repacked = np.zeros(
            (rows // layout.interleave, stored.data.size // rows * layout.interleave), np.uint8
        )
        library.rowloom_repack(
            ctypes.byref(Weights.of(stored)), layout.id, repacked.ctypes.data, 0, ith, threads
        )
        touched = repacked.any(axis=1).repeat(layout.interleave)
        assert touched.sum() == rows // threads
        for function, matrices, slots in (("matmul", [w], 1), ("expert_matmul", [w, routing], 2)):
            y = np.full((tokens, slots, rows), np.nan, np.float32)
            buffers = x.ctypes, size(4 * cols), size(tokens), y.ctypes, size(y.strides[0]), scratch.ctypes
            assert library[f"rowloom_{function}"](*matrices, *buffers, size(scratch.size), ith, threads) == 0
            assert (np.isfinite(y) == touched).all()


@pytest.mark.parametrize("case", ["qwen3moe", "qwen2"])
def test_sliced_routers_and_shares_of_several_matrices_give_the_same_bits(case, kernels, tmp_path):
    path = write_model(tmp_path / "model.gguf", case, {"embedding_length": 1056, "block_count": 1})
    results = []
    for threads in (1, 3, THREADS):
        with Model.load(path, kernels, threads=threads) as model:
            results.append(np.vstack([model.evaluate(part, len(part)) for part in (TOKENS, [1], [2, 3, 4])]))
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])


def test_a_thin_matrix_gives_what_its_rows_give_in_a_larger_one(kernels, tmp_path):
    table = np.random.default_rng(0).standard_normal((600, 1056), np.float32)
    sizes, logits = {"embedding_length": 1056, "block_count": 1, "vocab_size": 600}, []
    for rows in (301, 600):
        path = write_model(
            tmp_path / f"{rows}.gguf",
            "qwen2",
            sizes,
            {"qwen2.vocab_size": rows},
            {"token_embd.weight": table[:rows]},
        )
        with Model.load(path, kernels) as model:
            logits.append(model.logits(TOKENS))
    np.testing.assert_allclose(logits[0], logits[1][:, :301], atol=1e-3)


def test_threads_that_run_out_leave_each_others_cursors_alone(native_build, tmp_path):
    for name in ("thread_pool.h", "thread_pool.c"):
        (tmp_path / name).write_text(TEMPLATES.get_template(f"executor/{name}.j2").render())
    shutil.copy(native_build / "rowloom.h", tmp_path)
    source = Path(__file__).with_name("idle_threads.c")
    program = compile_program(source, "generic", tmp_path, f"-I{tmp_path}", tmp_path / "thread_pool.c")
    done = subprocess.run([program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["all busy: 0 visits", "half absent: 640 items, each done once"]
