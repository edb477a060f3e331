"""Several contexts on one set of weights."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rowloom.runtime import Model, RowloomError
from rowloom.runtime.nn.plan import Plan
from tiny_models import TOKENS, write_model


@pytest.fixture
def model(kernels, tmp_path):
    with Model.load(write_model(tmp_path / "model.gguf"), kernels, threads=2) as model:
        yield model


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("batch", [5, 512])
def test_a_step_gives_each_sequence_what_it_gets_alone(batch, kernels, tmp_path):
    """There are more sequences than one step holds, and some want no logits."""
    with Model.load(write_model(tmp_path / "model.gguf", "gemma3-capped"), kernels, batch=batch) as model:
        prompts = [TOKENS[i % 30 :][: 3 + i % 7] for i in range(70)]
        parts = [(model.sequence(), prompt, i % 4) for i, prompt in enumerate(prompts)]
        first = model.evaluate_many(parts)
        second = model.evaluate_many([(sequence, [7], 1) for sequence, _, _ in parts])
        for (sequence, prompt, outputs), *logits in zip(parts, first, second, strict=True):
            assert sequence.tokens == [*prompt, 7]
            assert_close(np.concatenate(logits), model.logits([*prompt, 7])[-1 - outputs :])


def test_a_fork_and_its_origin_go_their_own_ways(model):
    model.evaluate(TOKENS[:30])
    whole, part = model.fork(), model.fork(10)
    model.rewind(5)
    model.evaluate(TOKENS[::-1])
    assert (whole.tokens, part.tokens) == (TOKENS[:30], TOKENS[:10])
    logits = model.evaluate_many([(whole, [1], 1), (part, [2], 1)])
    assert_close(logits[0], model.logits([*TOKENS[:30], 1])[-1:])
    assert_close(logits[1], model.logits([*TOKENS[:10], 2])[-1:])


def test_windows_rewind_anywhere_and_to_a_prompts_end_for_free(kernels, tmp_path):
    path = write_model(tmp_path / "model.gguf", "gemma4-small", {"context_length": 2048})
    text = TOKENS * 36
    with Model.load(path, kernels) as model:
        expected = model.sequence().logits(text)
        model.evaluate(text[:700])
        for start in range(700, 1600, 15):
            model.evaluate(text[start : start + 15], 15)
        for length, still_held in [(1590, True), (1200, False), (697, True), (300, False)]:
            fork = model.fork(length)
            assert (fork.evaluated == length) == still_held
            assert_close(fork.evaluate([text[length]])[0], expected[length])


def test_a_bad_step_changes_no_sequence(model, kernels):
    other = model.sequence()
    with Model.load(model.path, kernels, threads=1) as stranger:
        for part, message in [
            ((model, [2], 1), "twice"),
            ((other, [301], 1), "no token"),
            ((stranger, [2], 1), "another"),
        ]:
            with pytest.raises(RowloomError, match=message):
                model.evaluate_many([(model, [1], 1), part])
    assert model.length == other.length == 0


def test_closing_a_sequence_leaves_the_model_and_closing_the_model_ends_all(model):
    first, second = model.sequence(), model.sequence()
    first.close()
    assert np.array_equal(second.logits(TOKENS), model.logits(TOKENS))
    model.close()
    for sequence in (first, second):
        with pytest.raises(RowloomError, match="closed"):
            sequence.evaluate([1])


def test_threads_that_rewind_one_model_get_their_own_scores(model):
    model.evaluate(TOKENS[:20])
    continuations = [[1, 2], [3, 4, 5], [6]]
    expected = [model.fork().evaluate(tokens) for tokens in continuations]
    all_rewound = threading.Barrier(3)

    def score(tokens):
        model.rewind(20)
        all_rewound.wait(10)
        return model.evaluate(tokens)

    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(score, continuations)), expected)


def test_a_rewind_outlasts_any_number_of_another_threads_steps(model):
    model.evaluate(TOKENS[:20])
    model.rewind(10)

    def work():
        model.rewind(5)
        model.evaluate([1])
        model.evaluate([2])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    model.evaluate([3])
    assert model.tokens == [*TOKENS[:10], 3]


def test_threads_may_hand_a_context_on(model):
    model.rewind(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.evaluate, [1, 2]).result()
    model.evaluate([3])
    assert model.tokens == [1, 2, 3]


def test_an_interrupted_step_leaves_the_context_as_it_was(model, monkeypatch):
    model.evaluate(TOKENS[:20])
    expected, run = model.fork().evaluate([1]), Plan.run

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plan, "run", interrupted)
        model.evaluate([5, 6, 7])
    assert np.array_equal(model.evaluate([1]), expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_computes_can_compute(model):
    expected, started, done = model.logits(TOKENS), threading.Event(), threading.Event()

    def compute():
        with model.lock:
            while not done.is_set():
                model.logits(TOKENS * 5)
                started.set()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(compute)
        started.wait(10)
        if not (child := os.fork()):
            status = 1
            try:
                signal.alarm(60)
                status = int(not np.array_equal(model.logits(TOKENS), expected))
                model.close()
            finally:
                os._exit(status)
        done.set()
    assert os.waitpid(child, 0)[1] == 0
