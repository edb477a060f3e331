import re

import numpy as np
import pytest

from hosted import predictions
from outside import outside
from rowloom.codegen.benchmarks import perplexity
from rowloom.runtime import Model
from tiny_models import write_talking_model
from tiny_text import CORPUS


@pytest.fixture
def files(tmp_path):
    (tmp_path / "text.txt").write_text((CORPUS * 6).replace("\r", "") + "<|im_end|>\n")
    other_norm = {"output_norm.weight": np.linspace(0.5, 1.5, 128, dtype=np.float32)}
    model, other = (
        write_talking_model(tmp_path / "a.gguf"),
        write_talking_model(tmp_path / "b.gguf", other_norm),
    )
    return model, other, tmp_path / "text.txt"


def figure(output, label):
    return float(re.search(rf"^{label}\W+([\d.]+)", output, re.M)[1])


def test_perplexity_equals_llama_cpps(files, codegen, tmp_path):
    scored, theirs, _ = predictions(outside("LLAMA_CPP_BIN", "llama-perplexity"), files[0], tmp_path)
    expected = np.exp(-theirs[np.arange(len(scored)), scored].mean())
    arguments = ["-m", files[0], "-f", tmp_path / "text.txt", "-c", "64", "--chunks", "4", "-t", "1"]
    last_line = codegen("perplexity", *arguments).splitlines()[-1]
    assert float(last_line.removeprefix("PPL = ")) == pytest.approx(expected, rel=0.002)


def test_the_figures_follow_their_definitions(files, codegen, kernels, monkeypatch):
    monkeypatch.setattr(perplexity, "LOGITS_AT_ONCE", 7000)  # several pieces for each chunk
    model, other, text = files
    output = codegen("perplexity", "-m", model, "--reference", other, "-f", text, "-c", "64", "--chunks", "2")

    logs = []
    for path in (model, other):
        with Model.load(path, kernels) as loaded:
            chunks = np.array(loaded.tokenize(text.read_text(), parse_special=False)[:128]).reshape(2, 64)
            chunks[:, 0] = loaded.tokenizer.bos
            logits = np.concatenate([loaded.logits(chunk)[32:63] for chunk in chunks]).astype(np.float64)
        logs.append(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))
    ours, reference = logs
    targets = np.arange(62), chunks[:, 33:].ravel()
    assert figure(output, "PPL") == pytest.approx(np.exp(-ours[targets].mean()), rel=0.002)
    assert figure(output, "Reference perplexity") == pytest.approx(
        np.exp(-reference[targets].mean()), rel=0.002
    )
    divergence = (np.exp(reference) * (reference - ours)).sum(axis=1).mean()
    assert figure(output, "Mean KL divergence") == pytest.approx(divergence, rel=0.002)
    agreement = 100 * np.mean(ours.argmax(axis=1) == reference.argmax(axis=1))
    assert figure(output, "Same top token") == pytest.approx(agreement, abs=2)


def test_a_bom_and_crlf_change_nothing(files, codegen, tmp_path):
    model, _, text = files
    saved = tmp_path / "saved é.txt"
    saved.write_text(text.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert len({codegen("perplexity", "-m", model, "-f", path, "-c", "64") for path in (text, saved)}) == 1


def test_only_the_chunks_that_are_scored_are_tokenized(files, kernels):
    with Model.load(files[0], kernels, context=64) as model:
        encode, read = model.tokenizer.encode_lazily, []
        model.tokenizer.encode_lazily = lambda *given, **more: (
            read.append(t) or t for t in encode(*given, **more)
        )
        assert len(perplexity.split_into_chunks(model, CORPUS * 1000, 1)) == 1
    assert len(read) <= 65


def test_what_cannot_be_measured_is_refused(files, codegen, tmp_path):
    model, _, text = files
    (tmp_path / "short.txt").write_text("Hello there")
    assert "too few for one chunk" in codegen(
        "perplexity", "-m", model, "-f", tmp_path / "short.txt", status=1
    )
    common = ["perplexity", "-f", text, "-c", "64", "-m"]
    alien = write_talking_model(tmp_path / "alien.gguf", pre=None)
    assert "another vocabulary" in codegen(*common, model, "--reference", alien, status=1)
    nans = {"blk.0.attn_v.weight": np.full((64, 128), np.nan, np.float32)}
    assert "not finite" in codegen(*common, write_talking_model(tmp_path / "nan.gguf", nans), status=1)
