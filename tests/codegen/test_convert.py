import io
import json
import subprocess

import gguf
import numpy as np
import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from outside import outside
from rowloom.codegen.convert import convert
from rowloom.codegen.files import stream
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.text.tokenizer import Tokenizer as GgufTokenizer
from tiny_checkpoint import FAMILIES, byte_tokenizer, logits, make_model, save_model, softmax

TEXT = "The weaver's shuttle passes through 12345 threads, then the loom beats the weft into the cloth. " * 3
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "modèle 1", *make_model())


def converted(folder, **options):
    out = folder.parent / "out.gguf"
    convert(folder, out, force=True, **options)
    return GgufFile.open(out)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "family, settings",
    [
        *((family, {}) for family in FAMILIES if family != "mistral"),
        ("llama", {"attention_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 4}}),
        ("llama", {"mlp_bias": True}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8, **LLAMA3}}),
        (
            "qwen3",
            {"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}},
        ),
    ],
)
def test_llama_cpp_computes_what_the_checkpoint_means(tmp_path, monkeypatch, family, settings):
    program = outside("LLAMA_CPP_BIN", "llama-perplexity")
    monkeypatch.setattr(stream, "CHUNK_WEIGHTS", 1)
    config, weights = make_model(family, **settings)
    file = converted(save_model(tmp_path / "model", config, weights, shards=3))
    (tmp_path / "text").write_text(TEXT)
    options = ["-m", file.path, "-f", tmp_path / "text", "-c", "64", "-b", "64", "--chunks", "1", "-t", "1"]
    subprocess.run(
        [program, *options, "--save-all-logits", tmp_path / "saved"], capture_output=True, check=True
    )

    # After a header and the tokens: for each token of the second half, log-probabilities in 16 bits.
    row = np.dtype([("step", "f4"), ("least", "f4"), ("steps", "u2", config["vocab_size"])])
    saved = np.fromfile(tmp_path / "saved", row, offset=20 + 4 * 64)
    expected = softmax(logits(config, weights, byte_tokenizer().encode(TEXT).ids[:64]))[32:63]
    theirs = saved["least"][:, None] + saved["step"][:, None] * saved["steps"]
    np.testing.assert_allclose(theirs, np.log(expected), atol=0.05)


def test_pairs_rotated_rows_when_chunks_cut_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_WEIGHTS", 1)
    config, weights = make_model(head_dim=24)
    file = converted(save_model(tmp_path / "model", config, weights))
    order = [24 * head + i + 12 * half for head in range(4) for i in range(12) for half in range(2)]
    expected = weights["model.layers.1.self_attn.q_proj.weight"][order]
    assert file.tensors["blk.1.attn_q.weight"].data.tobytes() == expected.tobytes()


def test_keeps_the_precision_of_matrices_and_widens_the_rest(tmp_path):
    config, weights = make_model("qwen3_moe")
    halves = {name: values.astype(np.float16) for name, values in weights.items()}
    file = converted(save_model(tmp_path / "model", config, halves))
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(file.path).tensors}
    for name, source, dtype in [
        ("output.weight", "lm_head.weight", np.float16),
        ("output_norm.weight", "model.norm.weight", np.float32),
        ("blk.0.ffn_gate_inp.weight", "model.layers.0.mlp.gate.weight", np.float32),
    ]:
        np.testing.assert_array_equal(tensors[name], halves[source].astype(dtype), strict=True)
    assert file.metadata["general.file_type"] == 1


def test_quantises_on_the_way(folder):
    types = {name: tensor.type.name for name, tensor in converted(folder, type="q8_0_r8").tensors.items()}
    assert (types["token_embd.weight"], types["blk.0.attn_q.weight"]) == ("Q8_0", "Q8_0_R8")


def test_a_sliding_window_bounds_the_context(tmp_path):
    file = converted(save_model(tmp_path / "model", *make_model("mistral", sliding_window=100)))
    assert file.metadata["llama.context_length"] == 100


def test_a_yarn_setting_that_transformers_ignores_changes_nothing(folder):
    scaling = {"rope_type": "yarn", "factor": 4}
    edit(folder / "config.json", rope_scaling=scaling)
    expected = converted(folder).path.read_bytes()
    edit(folder / "config.json", rope_scaling=scaling | {"attn_factor": 1.5})
    assert converted(folder).path.read_bytes() == expected


def test_reads_rope_parameters_and_a_config_saved_by_notepad(folder):
    edit(folder / "config.json", rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 7e5})
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    assert converted(folder).metadata["llama.rope.freq_base"] == 7e5


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"model_type": None}, "has no model_type"),
        ({"hidden_size": "64"}, "hidden_size.*positive integer"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* no place"),
        ({"num_hidden_layers": 10**9}, r"lack model\.layers\.2"),
        ({"intermediate_size": 64}, "gate_proj.* shape"),
        ({"vocab_size": 100}, "tokenizer .* only 100"),
        ({"vocab_size": 2**31}, "vocab_size"),
    ],
)
def test_refuses_by_name(folder, changes, cause):
    edit(folder / "config.json", **changes)
    with pytest.raises(RowloomError, match=cause):
        converted(folder)
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(
    "name, changes, cause",
    [
        ("tokenizer_config.json", {"add_bos_token": "false"}, "add_bos_token.* true or false"),
        ("tokenizer_config.json", {"eos_token": "</s >"}, "eos_token '</s >'"),
        ("tokenizer.json", {"model": {"vocab": {"a": "0"}}}, "'a' the id '0'"),
        ("tokenizer.json", {"model": {"vocab": {"a": 499}}}, "500 tokens and the model only 288"),
    ],
)
def test_refuses_a_tokenizer_setting_that_it_would_misread(folder, name, changes, cause):
    edit(folder / name, **changes)
    with pytest.raises(RowloomError, match=cause):
        converted(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut", "pointer"])
def test_names_a_damaged_file(folder, name, damage):
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage != "missing":
        (folder / name).write_bytes(content[:-9] if damage == "cut" else b"version https://git-lfs")
    with pytest.raises(RowloomError, match=name):
        converted(folder)


def test_refuses_nan_and_to_overwrite_its_source(tmp_path):
    config, weights = make_model()
    weights["lm_head.weight"][7, 3] = np.nan
    folder = save_model(tmp_path / "model", config, weights)
    with pytest.raises(RowloomError, match="output.weight has a NaN .* row 7"):
        converted(folder)
    with pytest.raises(RowloomError, match="also the input"):
        convert(folder, folder / "model.safetensors", force=True)


def test_describes_a_byte_level_vocabulary(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "<|tool|>"])
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
        r"|\s+(?!\S)|\s+"
    )
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizers.Sequence(steps), normalizers.NFC()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_bytes(b"a\r\nb")
    edit(folder / "tokenizer_config.json", chat_template=[{"name": "tools", "template": "c"}])

    file = converted(folder)
    keys = {key.removeprefix("tokenizer."): value for key, value in file.metadata.items()}
    assert (keys["ggml.pre"], keys["ggml.eos_token_id"], keys["ggml.add_eos_token"]) == ("qwen2", 258, False)
    assert keys["ggml.token_type"][256:262] == [1, 3, 3, 4, 3, 5]
    assert (keys["chat_template"], keys["chat_template.tools"]) == ("a\nb", "c")
    assert GgufTokenizer.from_gguf(file).encode(TEXT) == tokenizer.encode(TEXT).ids

    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(RowloomError, match="pre_tokenizer"):
        converted(folder)


def train_sentencepiece(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split(", ")), model_writer=model, model_type=kind, vocab_size=320,
        hard_vocab_limit=False, byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    return model.getvalue()


def test_tokenizes_as_sentencepiece_does(tmp_path):
    folder = save_model(tmp_path / "model", *make_model(vocab_size=320))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model := train_sentencepiece("bpe"))
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(f"{TEXT}naïve", add_bos=True)
    assert GgufTokenizer.from_gguf(converted(folder)).encode(f"{TEXT}naïve") == expected


def test_scores_a_sentencepiece_vocabulary_by_its_merges(tmp_path):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=320, special_tokens=special))
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][3:]
    folder = save_model(tmp_path / "model", *make_model(vocab_size=320))
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    assert (
        GgufTokenizer.from_gguf(converted(folder)).encode(f"{TEXT}naïve")
        == tokenizer.encode(f"{TEXT}naïve").ids
    )
