import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from rowloom.runtime import Model
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from tiny_gguf import write_gguf
from tiny_models import CASES, CONTEXT, TOKENS, describe, write_model, write_talking_model


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "modèle léger.gguf")


@pytest.fixture
def model(path, kernels):
    with Model.load(path, kernels, threads=2) as model:
        yield model


@pytest.mark.parametrize("batch", [1, 7, 45])
@pytest.mark.parametrize("outputs", [0, 1, 8, 44])
def test_batches_and_skipped_logits_change_nothing(batch, outputs, model, path, kernels):
    expected = model.logits([*TOKENS, 5])
    with Model.load(path, kernels, batch=batch) as other:
        logits = np.concatenate([other.evaluate(TOKENS, outputs), other.evaluate([5])])
    np.testing.assert_allclose(logits, expected[-1 - outputs :], rtol=0, atol=0.02)


def test_rewinding_forgets_the_rest(model):
    model.evaluate(TOKENS[:20])
    expected = model.evaluate([7, 8, 9])
    model.evaluate(TOKENS * 4)
    model.rewind(20)
    assert np.array_equal(model.evaluate(np.array([7, 8, 9])), expected)
    assert model.tokens == [*TOKENS[:20], 7, 8, 9]


def test_a_growing_cache_keeps_its_contents(model, path, kernels):
    parts = [TOKENS[:3], TOKENS, [1], TOKENS * 2, TOKENS, TOKENS]
    expected = [model.evaluate(part) for part in parts]
    with Model.load(path, kernels) as growing:
        assert np.array_equal([growing.evaluate(part) for part in parts], expected)


def test_windows_may_be_listed_layer_by_layer(kernels, tmp_path):
    results = []
    for pattern in (3, [True, True, False] * 2 + [True], 4):
        path = write_model(tmp_path / "gemma.gguf", "gemma3", {"attention.sliding_window_pattern": pattern})
        with Model.load(path, kernels) as model:
            results.append(model.logits(TOKENS).tobytes())
    assert results[0] == results[1] != results[2]


def test_the_context_fills_to_its_last_token(model):
    assert np.isfinite(model.logits([3] * CONTEXT)).all()
    with pytest.raises(RowloomError, match="257 tokens are too many for the context of 256"):
        model.evaluate([3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logits([]), "empty"),
        (lambda model: model.logits([1, 301]), "no token 301"),
        (lambda model: model.logits([-1]), "no token -1"),
        (lambda model: model.evaluate([1 << 32]), "no token 4294967296"),
        (lambda model: model.logits([1.5]), "integers"),
        (lambda model: model.logits("Hello"), "integers"),
        (lambda model: model.logits(np.ones((2, 2), int)), "integers"),
        (lambda model: model.logits([1] * 257), "context of 256"),
        (lambda model: model.evaluate([1], outputs=2), "2 of 1 tokens"),
        (lambda model: model.rewind(4), "holds 3"),
        (lambda model: model.rewind(-1), "holds 3"),
        (lambda model: model.tokenize("Hello"), "no tokenizer"),
    ],
)
def test_a_bad_call_is_refused_and_keeps_the_context(call, message, model):
    model.evaluate([1, 2, 3])
    with pytest.raises(RowloomError, match=message):
        call(model)
    assert model.tokens == [1, 2, 3]


@pytest.mark.parametrize("option", ["threads", "context", "batch"])
@pytest.mark.parametrize("value", [0, 1 << 40])
def test_options_are_checked(option, value, path, kernels):
    with pytest.raises(RowloomError, match="choose 1 to"):
        Model.load(path, kernels, **{option: value})


def test_greedy_text_follows_the_logits(kernels, tmp_path):
    with Model.load(write_talking_model(tmp_path / "model.gguf"), kernels) as model:
        answer = model.generate("Hello there", max_tokens=6, temperature=0)
        assert "".join(answer) == model.tokenizer.decode(answer.tokens)
        logits = model.logits(model.tokenize("Hello there") + answer.tokens)
        assert logits[-7:-1].argmax(axis=1).tolist() == answer.tokens

        messages = [{"role": "user", "content": "Hello"}]
        list(model.chat(messages, max_tokens=1))
        assert model.tokens == model.chat_template.encode(messages)


def test_closing_frees_threads_and_the_file(path, kernels):
    before = set(threading.enumerate())
    model = Model.load(path, kernels, threads=3)
    model.logits(TOKENS)
    assert len(set(threading.enumerate()) - before) == 2
    model.close()
    model.close()
    assert not set(threading.enumerate()) - before
    maps = Path("/proc/self/maps")
    assert not maps.exists() or str(path) not in maps.read_text()
    with pytest.raises(RowloomError, match="closed"):
        model.logits(TOKENS)


def test_a_model_does_not_keep_the_metadata_of_its_file(path, kernels):
    file = GgufFile.open(path)
    reference = weakref.ref(file)
    with Model.load(file, kernels):
        del file
        gc.collect()
        assert reference() is None


def test_a_forgotten_model_ends_its_threads(path, kernels):
    before = set(threading.enumerate())
    model = Model.load(path, kernels, threads=2)
    (helper,) = set(threading.enumerate()) - before
    del model
    gc.collect()
    helper.join(10)
    assert not helper.is_alive()


def test_closing_waits_for_another_thread(model):
    started = threading.Event()

    def work():
        while True:
            model.logits(TOKENS)
            started.set()

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        started.wait(10)
        model.close()
        assert "closed" in str(working.exception())


def test_two_models_run_from_two_threads(model, kernels, tmp_path):
    def steps(model):
        model.rewind(0)
        return np.concatenate([model.evaluate([token]) for token in TOKENS * 3])

    with Model.load(write_model(tmp_path / "other.gguf", "qwen3moe"), kernels, threads=2) as other:
        alone = [steps(model), steps(other)]
        with ThreadPoolExecutor(2) as pool:
            assert np.array_equal(list(pool.map(steps, [model, other])), alone)


def test_a_split_model_equals_the_whole(model, kernels, tmp_path):
    metadata, tensors = describe("llama")
    for number in range(2):
        keys = {"split.no": np.uint16(number), "split.count": np.uint16(2)} | ({} if number else metadata)
        shard = tmp_path / f"m-0000{number + 1}-of-00002.gguf"
        write_gguf(shard, keys, dict(list(tensors.items())[number::2]))
    with Model.load(shard, kernels) as split:
        assert np.array_equal(split.logits(TOKENS), model.logits(TOKENS))


ONES = np.ones(128, np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba' is not supported"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "llama.attention.max_alibi_bias = 8.0 is not supp"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.sliding_window": 16}, {}, r"sliding_window .* context \(-c\) of 16"),
        ({"llama.attention.value_length": 16}, {}, "value_length = 16"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "rope.scaling.type = 'dynamic'"),
        (
            {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_ext_factor": 0.5},
            {},
            "yarn_ext_factor",
        ),
        ({"llama.next_year": [1, 2]}, {}, "llama.next_year"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        (
            {"llama.attention.head_count_kv": [2, 1, 1]},
            {},
            "head_count_kv does not hold a whole number for each",
        ),
        ({"llama.embedding_length": [128, 128]}, {}, "embedding_length is given layer by layer"),
        ({"llama.attention.head_count_kv": 3}, {}, "does not divide 4 heads"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.rope.dimension_count": 34}, {}, "dimension_count is 34"),
        ({"llama.rope.dimension_count": 7}, {}, "dimension_count is 7"),
        ({"llama.rope.freq_base": -1.0}, {}, "freq_base is -1"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.block_count": 3}, {}, "'blk.2.attn_norm.weight' is missing"),
        ({"llama.block_count": 1}, {}, "'blk.1.attn_norm.weight' has no place"),
        (
            {"llama.feed_forward_length": 192},
            {},
            r"shape \[128, 160\], where the metadata implies \[128, 192",
        ),
        ({}, {"blk.0.ffn_norm.bias": ONES}, "'blk.0.ffn_norm.bias' has no place"),
        ({}, {"blk.0.attn_q.bias": ONES[:64]}, "'blk.0.attn_q.bias' has the shape"),
        ({}, {"output.weight": np.ones((300, 128), np.float32)}, "'output.weight' has the shape"),
        ({}, {"output.weight": (26, (128, 301), bytes(4 * 128 * 301))}, "'output.weight' is I32"),
        ({}, {"output_norm.weight": ONES * np.nan}, "'output_norm.weight' holds the value nan"),
        ({}, {"rope_freqs.weight": ONES[:16] * 0}, "'rope_freqs.weight' holds the value 0"),
    ],
)
def test_what_cannot_run_is_refused_by_name(metadata, tensors, message, kernels, tmp_path):
    with pytest.raises(RowloomError, match=message):
        Model.load(write_model(tmp_path / "bad.gguf", metadata=metadata, tensors=tensors), kernels)


def test_features_that_are_turned_off_are_accepted(model, kernels, tmp_path):
    off = {
        "expert_count": 0,
        "attention.causal": True,
        "attention.sliding_window": CONTEXT,
        "logit_scale": 1.0,
        "rope.scaling.yarn_ext_factor": 0.0,
    }
    with Model.load(write_model(tmp_path / "off.gguf", changes=off), kernels) as other:
        assert np.array_equal(other.logits(TOKENS), model.logits(TOKENS))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope.scaling.yarn_attn_factor": 0.8782488},
        {"rope.scaling.yarn_ext_factor": 1.0, "rope.scaling.yarn_truncate": True},
        {"vision.block_count": 27, "vision.attention.head_count": 16, "mm.tokens_per_image": 256},
    ],
)
def test_keys_of_published_files_that_change_nothing_are_accepted(changes, kernels, tmp_path):
    results = []
    for keys in (None, changes):
        with Model.load(write_model(tmp_path / "model.gguf", "qwen3", keys), kernels) as model:
            results.append(model.logits(TOKENS))
    assert np.array_equal(*results)


def test_the_context_ends_at_the_trained_length(path, kernels, tmp_path):
    with Model.load(path, kernels, context=4 * CONTEXT) as model, pytest.raises(RowloomError) as refusal:
        model.logits([1] * (CONTEXT + 1))
    assert "trained for 256" in str(refusal.value) and "-c" not in str(refusal.value)
    with (
        Model.load(path, kernels, context=8) as model,
        pytest.raises(RowloomError, match="raise the context"),
    ):
        model.logits([1] * 9)
    with Model.load(write_model(tmp_path / "yarn.gguf", "qwen3", {"context_length": 64}), kernels) as model:
        assert model.context == 4 * 64


def test_a_router_of_nans_picks_real_experts(kernels, tmp_path):
    router = {"blk.0.ffn_gate_inp.weight": np.full((8, 128), np.nan, np.float32)}
    with Model.load(write_model(tmp_path / "nan.gguf", "qwen3moe", tensors=router), kernels) as model:
        assert np.isnan(model.logits(TOKENS)).all()


@pytest.mark.parametrize("case", [case for case in CASES if case != "gemma3-27b"])
def test_mutated_models_run_or_get_one_line(case, kernels, tmp_path):
    generator, refused = random.Random(case), 0
    metadata, tensors = describe(case)
    numbers = [0, 1, 2, 3, 8, 31, 64, 513, 1 << 20, (1 << 31) - 1, (1 << 32) - 1]
    for _ in range(25):
        key, name = generator.choice(list(metadata)), generator.choice(list(tensors))
        keys, values, tensor = dict(metadata), dict(tensors), tensors[name]
        if generator.random() < 0.7:
            keys[key] = generator.choice([*numbers, np.int32(-1), 0.0, 1e-38, 3e38, np.nan, "x", [1], True])
        else:
            values[name] = generator.choice(
                [tensor.T, tensor[1:], tensor[..., :-1], tensor.ravel(), tensor * 1e30]
            )
        try:
            with Model.load(write_gguf(tmp_path / "mutant.gguf", keys, values), kernels, threads=1) as model:
                assert model.logits(TOKENS[:20]).shape == (20, model.vocabulary)
        except RowloomError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 0 < refused < 25
