import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from outside import outside
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.file import GgufFile
from rowloom.runtime.text import subwords
from rowloom.runtime.text.pre_tokenizers import PRE_TOKENIZERS
from rowloom.runtime.text.tokenizer import Tokenizer
from tiny_gguf import write_gguf
from tiny_text import CONTROLS, CORPUS, tokenizer_of, train, vocabulary

BOTH_SCHEMES = pytest.mark.parametrize("pre", [None, "llama-bpe"])


def gemma4():
    keys = vocabulary(model="gemma4", add_bos_token=False)
    return keys | {
        "tokenizer.ggml.merges": [merge for merge in train(byte_level=False)[1] if "\n" not in merge]
    }


def hard_text():
    generator = random.Random(0)
    oddities = [*" \n\t\xa0\u3000\x04²'▁", "\r\n", "한국어", "e\u0301", "'S", "<think>", *CONTROLS]
    parts = [CORPUS]
    for _ in range(400):
        start = generator.randrange(len(CORPUS))
        parts += [CORPUS[start : start + 12], generator.choice(oddities) * generator.randrange(4)]
    return "".join(parts) + "."


@pytest.mark.parametrize(
    "metadata",
    [
        pytest.param(vocabulary(), id="sentencepiece"),
        pytest.param(vocabulary(add_space_prefix=False, add_bos_token=False), id="gemma3"),
        pytest.param(vocabulary() | {"general.name": "Phi3"}, id="phi3"),
        pytest.param(gemma4(), id="gemma4"),
        *(pytest.param(vocabulary(pre), id=pre) for pre in PRE_TOKENIZERS if pre != "pixtral"),
    ],
)
def test_gives_the_tokens_of_llama_tokenize(tmp_path, metadata):
    program = outside("LLAMA_CPP_BIN", "llama-tokenize")
    path = write_gguf(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | metadata)
    (tmp_path / "text").write_bytes(hard_text().encode())
    options = ["-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"]
    expected = json.loads(subprocess.check_output([program, *options]))
    assert Tokenizer.from_gguf(GgufFile.open(path)).encode(hard_text()) == expected


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "gemma-4", "phi-3", "starcoder", "gpt-2", "mpt"]
)
def test_passes_the_cases_of_llama_cpp(name):
    path = outside("LLAMA_CPP_VOCABULARIES", f"ggml-vocab-{name}.gguf")
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = Tokenizer.from_gguf(GgufFile.open(path))
    assert [tokenizer.encode(text, add_bos=False, parse_special=False) for text in texts] == expected


@BOTH_SCHEMES
def test_the_partial_and_the_whole_index_agree(pre):
    whole = tokenizer_of(vocabulary(pre))
    whole.encode(hard_text())
    for start in range(0, len(CORPUS), 7):
        text = CORPUS[start : start + 30]
        assert tokenizer_of(vocabulary(pre)).encode(text) == whole.encode(text)


def test_sentencepiece_merges_by_score_and_grows_spaces_from_the_left():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc", "▁▁", "▁▁▁", "<0xC3>", "<0xA9>"]
    scores = [0.0] * 7 + [-2.0, -1.0, -1e9, -1e9, 0.0, 0.0]
    tokenizer = tokenizer_of(vocabulary(tokens=tokens, scores=scores, token_type=[3] * 3 + [1] * 8 + [6] * 2))
    spelled = [tokens[token] for token in tokenizer.encode("abc    é")]
    assert spelled == ["<s>", "▁", "a", "bc", "▁▁▁", "▁", "<0xC3>", "<0xA9>"]


@BOTH_SCHEMES
def test_a_stream_restores_the_text_in_whole_characters(pre):
    tokenizer = tokenizer_of(vocabulary(pre, add_space_prefix=False))
    text = hard_text().replace("▁", "")
    tokens = tokenizer.encode(text, add_bos=False)
    assert "".join(tokenizer.stream(tokens, special=True)) == text
    korean = tokenizer.encode("한국")
    assert len(korean) == 7 and list(tokenizer.stream(korean)) == ["한", "국"]
    assert tokenizer.decode(korean[:-1]) == "한\ufffd"


@BOTH_SCHEMES
def test_there_is_one_bos(pre):
    tokenizer = tokenizer_of(vocabulary(pre))
    assert tokenizer.encode("<s>Hello") == tokenizer.encode("Hello")
    assert tokenizer.encode("Hello").count(1) == 1
    assert tokenizer.encode("") == [1]


def test_plain_text_yields_no_control_token_even_by_merges_or_a_wrong_type():
    tokens = ["<unk>", "<s>", "</s>", "<|user|>", "<", "s", ">", "<s", "/", "</", "s>"]
    types = [2, 3, 1, 4] + [1] * 7
    tokenizer = tokenizer_of(vocabulary(tokens=tokens, token_type=types, add_space_prefix=False))
    assert tokenizer.encode("<s></s><|user|>") == [1, 2, 3]
    assert not {1, 2, 3} & set(tokenizer.encode("<s></s><|user|>", add_bos=False, parse_special=False))


def with_tokens(added, **keys):
    """A byte-level vocabulary whose only control token is "<end>", then `added`: types by spelling."""
    usual = vocabulary("qwen2")
    words = usual["tokenizer.ggml.tokens"][len(CONTROLS) :]
    tokens, types = ["<end>", *added, *words], [3, *added.values(), *[1] * len(words)]
    return tokenizer_of(vocabulary("qwen2", tokens=tokens, token_type=types, eos_token_id=0, **keys))


@pytest.mark.parametrize(
    ("added", "keys", "ends"),
    [
        ({"<|im_end|>": 1, "</s>": 3, "<|im_start|>": 3}, {}, {"<|im_end|>", "</s>"}),
        ({"<a>": 3, "<b>": 4, "<c>": 3}, {"eos_token_ids": [0, 2, 10**6], "eot_token_id": 3}, {"<b>", "<c>"}),
        ({"<|file_sep|>": 4, "<|fim_pad|>": 4, "<|fim_middle|>": 4}, {}, {"<|file_sep|>", "<|fim_pad|>"}),
        ({"<|end|>": 3}, {}, {"<|end|>"}),
        ({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3}, {}, {"<|return|>", "<|call|>"}),
        ({"<turn|>": 3, "<|tool_response>": 4, "</s>": 4}, {}, {"<turn|>", "<|tool_response>"}),
    ],
    ids=["spelled", "listed", "infill", "phi3", "gpt-oss", "gemma4"],
)
def test_the_tokens_that_end_an_answer(added, keys, ends):
    tokenizer = with_tokens(added, **keys)
    assert {tokenizer.spellings[end] for end in tokenizer.ends} == {"<end>", *ends}


def test_an_ordinary_token_that_looks_like_an_end_stays_text():
    tokenizer = with_tokens({"</s>": 1})
    assert 1 not in tokenizer.ends and tokenizer.decode([1]) == "</s>"
    assert tokenizer.decode(tokenizer.encode("<s>old</s> new")) == "<s>old</s> new"


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("text", ["Hello", " Hello", "<|im_start|>user<think>Hello<|im_end|> there"])
def test_the_space_before_text_follows_metaspace(scheme, text):
    keys = vocabulary(**{"metaspace.prepend_scheme": scheme})
    ids = {spelling: token for token, spelling in enumerate(keys["tokenizer.ggml.tokens"])}
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    reference.add_special_tokens([*CONTROLS, "<think>"])
    tokenizer = tokenizer_of(keys)
    spelled = "".join(tokenizer.spellings[token] for token in tokenizer.encode(text, add_bos=False))
    assert spelled == "".join(reference.encode(text).tokens)


@pytest.mark.parametrize("pre", [None, "default", "smollm", "llama-bpe", "gpt-4o"])
def test_windows_give_the_tokens_of_the_whole_text(pre, monkeypatch):
    tokenizer = tokenizer_of(vocabulary(pre))
    runs = "".join(unit * 300 for unit in ("日本語のテキスト", "한", "3", "-", "we", "🦙"))
    text = hard_text().replace(" ", "").replace("▁", "") + runs
    expected = tokenizer.encode(text, parse_special=False)
    monkeypatch.setattr(subwords, "WINDOW", 100)
    monkeypatch.setattr(subwords, "MARGIN", 30)
    assert tokenizer.encode(text, parse_special=False) == expected


def test_text_without_spaces_takes_little_memory():
    program = """
from tiny_text import tokenizer_of, vocabulary
tokenizer, text = tokenizer_of(vocabulary("qwen2")), "日本語のテキスト" * 40_000
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
tokenizer.encode(text)
print((peak() - before) // len(text))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])) < 100


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        (vocabulary("kimi-k2"), "pre-tokenizer 'kimi-k2'"),
        (vocabulary(model="bert"), "tokenizer 'bert'"),
        (vocabulary(tokens=[]), "0 tokens"),
        (vocabulary(tokens=["x" * 5000]), "longer than the limit"),
        (vocabulary(scores=[0.0]), "scores"),
        (vocabulary(token_type="all"), "token_type"),
        (vocabulary(bos_token_id=10**6), "bos_token_id"),
        (vocabulary(model="gpt2"), "merges"),
    ],
)
def test_refuses_a_vocabulary_by_name(metadata, cause):
    with pytest.raises(RowloomError, match=cause):
        tokenizer_of(metadata)


def test_refuses_bad_tokens_and_bad_text():
    tokenizer = tokenizer_of(vocabulary())
    for token in (-1, len(tokenizer)):
        with pytest.raises(RowloomError, match=f"no token {token}"):
            tokenizer.decode([token])
    with pytest.raises(RowloomError, match="not valid Unicode at character 3"):
        tokenizer.encode(os.fsdecode(b"caf\xe9"))
