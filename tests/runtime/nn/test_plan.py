"""Graphs against NumPy, whatever fusion and the sharing of memory make of them."""

import random

import numpy as np
import pytest

from rowloom.runtime import RowloomError, Tensor
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.model.engine import Engine
from rowloom.runtime.native.operators import Operators
from rowloom.runtime.native.program import Segment
from rowloom.runtime.native.thread_pool import ThreadPool
from rowloom.runtime.nn.functional import swiglu
from rowloom.runtime.nn.graph import Graph, apply
from rowloom.runtime.nn.plan import Plan
from rowloom.runtime.nn.scope import Scope
from rowloom.runtime.nn.weights import WeightStore
from tiny_models import write_model

WIDTH, BATCH = 32, 24


def normed(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-3)


def random_operation(choose, rng, graph, first, second):
    """A value and its expected rows, from two such pairs."""
    (x, rows), (other, other_rows) = first, second

    def linear():
        w = (rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float32)
        return Scope(None, None, graph).multiply(Tensor(w.tobytes(), "F32", WIDTH, WIDTH), x), rows @ w.T

    match choose(["linear", "residual", "gated", "add", "gate", "norm", "heads", "scale", "slices"]):
        case "linear":
            return linear()
        case "residual":
            branch, branch_rows = linear()
            return other + branch, other_rows + branch_rows
        case "gated":
            (a, a_rows), (b, b_rows) = linear(), linear()
            return swiglu(a, b), a_rows / (1 + np.exp(-a_rows)) * b_rows
        case "add":
            return x + other, rows + other_rows
        case "gate":
            return x * apply("sigmoid", other), rows / (1 + np.exp(-other_rows))
        case "norm":
            weight = rng.uniform(0.5, 1.5, WIDTH).astype(np.float32)
            return apply("rms_norm", x, graph.constant(weight), 1e-3), normed(rows) * weight
        case "heads":
            weight = rng.uniform(0.5, 1.5, 8).astype(np.float32)
            heads = apply("rms_norm", x.grouped(8), graph.constant(weight), 1e-3)
            return heads.flat(), (normed(rows.reshape(BATCH, -1, 8)) * weight).reshape(BATCH, -1)
        case "scale":
            return x * apply("sigmoid", x[3:4]), rows / (1 + np.exp(-rows[:, 3:4]))
        case "slices":
            halves = other.grouped(8)[4:].flat()
            expected = rows.reshape(BATCH, 2, -1) + other_rows.reshape(BATCH, 4, 8)[..., 4:].reshape(
                BATCH, 1, -1
            )
            return (x.grouped(WIDTH // 2) + halves).flat(), expected.reshape(BATCH, -1)


def test_random_graphs(kernels):
    operators, pool = Operators(kernels.manifest), ThreadPool(kernels.library, 2)
    segments, outputs = [Segment(0, 10, 2), Segment(0, 1, 0), Segment(0, 13, 9)], [8, 9, *range(15, 24)]
    for seed in range(150):
        choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
        graph = Graph(kernels.library, operators)
        values = [(graph.input(WIDTH), rng.normal(size=(BATCH, WIDTH)).astype(np.float32))]
        for _ in range(10):
            values.append(random_operation(choose, rng, graph, choose(values[-2:]), choose(values)))
        kept = choose(values[1:-1])
        plan = Plan(graph, values[-1][0], BATCH, kept=[kept[0]])
        plan.array(values[0][0])[:] = values[0][1]
        result = np.empty((len(outputs), WIDTH), np.float32)
        plan.run(pool, segments, result.ctypes.data)
        for actual, (_, expected) in [(result, values[-1]), (plan.array(kept[0])[: len(outputs)], kept)]:
            np.testing.assert_allclose(
                actual, expected[outputs], rtol=2e-3, atol=2e-3, err_msg=f"seed {seed}"
            )
    pool.close()


@pytest.fixture
def nodes_of(kernels, tmp_path):
    def nodes(case, changes=None):
        with GgufFile.open(write_model(tmp_path / "model.gguf", case, changes)) as file:
            return Engine(file, WeightStore(file, kernels, False), kernels, None, 8).plan.nodes

    return nodes


def test_a_misspelt_operator_or_a_missing_argument_is_named(kernels):
    x = Graph(kernels.library, Operators(kernels.manifest)).input(WIDTH)
    with pytest.raises(RowloomError, match="no operator 'softcap', only .*soft_cap"):
        apply("softcap", x, 30.0)
    with pytest.raises(TypeError, match="soft_cap takes x, cap"):
        apply("soft_cap", x)


def test_a_llama_layer_is_five_operations(nodes_of):
    layer = nodes_of("llama", {"block_count": 3})[1:6]
    assert [node.operator for node in layer] == ["project", "attend", "project", "project", "project"]
    qkv, _, output, gated, down = layer
    assert len(qkv.results) == 3 and "norm" in qkv.settings
    assert gated.settings["gated"] and "norm" in gated.settings
    assert output.accumulates and down.accumulates


def test_work_that_no_cache_needs_is_done_only_for_tokens_with_logits(nodes_of):
    attention = [node for node in nodes_of("gemma4-small") if node.operator == "attend"]
    assert [node.outputs_only for node in attention] == [False] * 2 + [True] * 4
