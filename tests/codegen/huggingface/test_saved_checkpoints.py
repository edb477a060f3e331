"""Checkpoints as people and each version of Transformers save them."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from rowloom.codegen.convert import convert
from rowloom.codegen.files import stream
from rowloom.runtime import Model
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.text.tokenizer import Tokenizer as GgufTokenizer
from tiny_checkpoint import byte_tokenizer, logits, make_model, save_model

BOS, EOS = 257, 258


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model", *make_model())


def converted(folder):
    convert(folder, folder.parent / "out.gguf", force=True)
    return GgufFile.open(folder.parent / "out.gguf")


def tensors(folder):
    return {name: (each.shape, each.data.tobytes()) for name, each in converted(folder).tensors.items()}


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def add_special_tokens(folder, *spellings):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(list(spellings))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_every_end_token_ends_an_answer(folder, file):
    add_special_tokens(folder, "<a>", "<|im_end|>", "<b>", "<c>")
    update(folder / file, eos_token_id=[259, EOS, 260, 261, 262, -1])
    result = converted(folder)
    assert GgufTokenizer.from_gguf(result).ends == {EOS, 259, 260, 261, 262}
    assert [result.metadata[f"tokenizer.ggml.{key}_token_id"] for key in ("eos", "eom", "eot")] == [
        EOS,
        259,
        261,
    ]


def test_a_default_end_in_the_config_yields_to_the_generation_config(folder):
    update(folder / "config.json", eos_token_id=2)
    update(folder / "generation_config.json", eos_token_id=EOS)
    assert GgufTokenizer.from_gguf(converted(folder)).ends == {EOS}
    (folder / "tokenizer_config.json").unlink()
    assert GgufTokenizer.from_gguf(converted(folder)).ends == {EOS}


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"eos_token_id": EOS, "top_p": None}, {}),
        (
            {"temperature": 0.5, "top_k": 1, "top_p": 0.75, "min_p": 0, "repetition_penalty": 1.25},
            {"temp": 0.5, "top_k": 1, "top_p": 0.75, "min_p": 0, "penalty_repeat": 1.25},
        ),
        ({"do_sample": True, "top_k": -1}, {"top_k": 0}),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0}),
    ],
)
def test_writes_the_sampling_defaults(folder, settings, expected):
    update(folder / "generation_config.json", **settings)
    file = converted(folder)
    found = {key: value for key, value in file.metadata.items() if key.startswith("general.sampling.")}
    assert found == {f"general.sampling.{key}": value for key, value in expected.items()}
    assert all(file.metadata_types[key] == ((5,) if key.endswith("top_k") else (6,)) for key in found)


@pytest.mark.parametrize("settings", [{"top_p": 90}, {"temperature": "0.7"}, {"top_k": 0.5}])
def test_names_a_sampling_default_that_is_wrong(folder, settings):
    update(folder / "generation_config.json", **settings)
    with pytest.raises(RowloomError, match=f"generation_config.json has {min(settings)}"):
        converted(folder)


@pytest.mark.parametrize("named", [False, True])
def test_takes_the_weights_that_transformers_would(folder, named):
    expected = tensors(folder)
    config, weights = make_model()
    stale = {name: -values for name, values in weights.items()}
    save_model(folder, config, stale, shards=2)
    if named:
        (folder / "model.safetensors").rename(folder / "tuned.safetensors")
        save_file(stale, folder / "model.safetensors")
        update(folder / "config.json", transformers_weights="tuned.safetensors")
    assert tensors(folder) == expected


@pytest.mark.parametrize("stale_shards", [False, True])
def test_downloads_only_the_weights_that_it_needs(tmp_path, folder, monkeypatch, stale_shards):
    save_model(folder, *make_model(), shards=2)
    if not stale_shards:
        (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    (snapshot := tmp_path / "snapshot").mkdir()

    def download(repository, allow_patterns):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    convert("owner/name", tmp_path / "out.gguf")
    expected = {"model"} if stale_shards else {"model-0", "model-1"}
    assert {path.stem for path in snapshot.glob("*.safetensors")} == expected


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    ],
    ids=["without a head", "compiled", "distributed", "tied to the head"],
)
def test_other_names_give_the_same_tensors(tmp_path, rename):
    config, weights = make_model("qwen2")
    renamed = {rename(name): values for name, values in weights.items()}
    expected = tensors(save_model(tmp_path / "usual", config, weights))
    assert tensors(save_model(tmp_path / "other", config, renamed)) == expected


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fused_experts_give_the_same_tensors(tmp_path, monkeypatch, family):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(stream, "CHUNK_WEIGHTS", 1)
    folder = save_model(tmp_path / "model", *make_model(family))
    expected = tensors(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(fused := tmp_path / "fused", save_original_format=False)
    shutil.copy(folder / "tokenizer.json", fused)
    assert b"experts.gate_up_proj" in (fused / "model.safetensors").read_bytes()
    assert tensors(fused) == expected


def test_a_model_with_mlp_bias_runs(tmp_path, kernels):
    config, weights = make_model(mlp_bias=True, head_dim=32)
    file, tokens = converted(save_model(tmp_path / "model", config, weights)), list(range(40, 50))
    found = Model.load(file.path, kernels).evaluate(tokens)
    np.testing.assert_allclose(np.ravel(found), logits(config, weights, tokens)[-1], atol=0.05)


def test_a_silent_config_means_the_defaults_of_its_model_type(tmp_path):
    config, weights = make_model("mixtral")
    del config["rope_theta"]
    assert converted(save_model(tmp_path / "a", config, weights)).metadata["llama.rope.freq_base"] == 1e6
    for window, context in [({}, 4096), ({"sliding_window": None}, 8192)]:
        folder = save_model(tmp_path / "b", *make_model("mistral", max_position_embeddings=8192.0, **window))
        assert converted(folder).metadata["llama.context_length"] == context


@pytest.mark.parametrize(
    "name, cause", [("adapter_config.json", "merge it"), ("pytorch_model.bin", "save it again")]
)
def test_names_weights_that_it_does_not_read(folder, name, cause):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(RowloomError, match=f"{name}.*{cause}"):
        converted(folder)


def test_reads_a_slow_tokenizer(folder):
    expected = converted(folder).metadata
    (folder / "tokenizer.json").unlink()
    byte_tokenizer().model.save(str(folder))
    (folder / "tokenizer_config.json").rename(folder / "special_tokens_map.json")
    update(folder / "added_tokens.json", **{"<s>": BOS, "</s>": EOS})
    update(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert converted(folder).metadata == expected
    update(folder / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    assert converted(folder).metadata["tokenizer.ggml.pre"] == "qwen2"


@pytest.mark.parametrize("scheme", ["first", "always", "never", "by a normalizer"])
def test_spaces_come_where_the_checkpoint_puts_them(tmp_path, scheme):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(
        ["hi there hi"], trainers.BpeTrainer(vocab_size=280, special_tokens=special)
    )
    if scheme == "by a normalizer":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][4:]
    folder = save_model(tmp_path / "model", *make_model())
    (folder / "tokenizer.json").write_text(json.dumps(saved))

    ours = GgufTokenizer.from_gguf(converted(folder))
    for text in ["<|im_start|>hi", "hi<|im_start|>hi there", " hi", "<|im_start|> hi</s>there"]:
        assert ours.encode(text) == tokenizer.encode(text).ids, text


def test_an_ordinary_token_that_ends_answers_is_still_text(folder):
    update(folder / "generation_config.json", eos_token_id=[EOS, byte_tokenizer().token_to_id("h")])
    tokenizer = GgufTokenizer.from_gguf(converted(folder))
    assert len(tokenizer.ends) == 2 and tokenizer.encode("the hat") == byte_tokenizer().encode("the hat").ids
