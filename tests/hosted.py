"""Small quantised models, and comparisons of a host's results with and without an adapter."""

import os
import re
import subprocess
import tempfile
from pydoc_data.topics import topics

import gguf
import numpy as np

from outside import outside
from tiny_gguf import write_gguf
from tiny_models import describe
from tiny_text import CHATML, vocabulary

TEXT = topics["execmodel"] + topics["objects"] + topics["naming"] + topics["calls"]
CLOSE = 2e-3  # another rounding of the activations diverges by up to half of this


def quantised(array, format):
    kind = gguf.GGMLQuantizationType[format]
    return int(kind), array.shape[::-1], gguf.quants.quantize(array, kind).tobytes()


def write_quantised_model(path, case="llama", format="Q8_0"):
    """Its embedding and its router stay F32."""
    keys = vocabulary("qwen2", add_bos_token=True) | {"tokenizer.chat_template": CHATML}
    metadata, tensors = describe(case, {"vocab_size": len(keys["tokenizer.ggml.tokens"])})
    for name, array in tensors.items():
        if array.ndim > 1 and "gate_inp" not in name and "token_embd" not in name:
            tensors[name] = quantised(array, format)
        if "gate_inp" in name:
            array *= 8  # or a rounding would swap experts of nearly equal, large weights
    return write_gguf(path, metadata | keys, tensors)


def write_lora(path):
    """For the llama case."""
    random, tensors = np.random.default_rng(0), {}
    for name, array in describe("llama")[1].items():
        if re.search(r"attn_q|ffn_(up|down)", name):
            tensors[f"{name}.lora_a"] = random.normal(0, 0.1, (8, array.shape[1])).astype(np.float32)
            tensors[f"{name}.lora_b"] = random.normal(0, 0.1, (array.shape[0], 8)).astype(np.float32)
    general = {"general.architecture": "llama", "general.type": "adapter"}
    return write_gguf(path, general | {"adapter.type": "lora", "adapter.lora.alpha": 8.0}, tensors)


def cpu_library():
    folder = outside("LLAMA_CPP_BIN", "llama-perplexity").parent
    return next(path for place in (folder, folder.parent / "lib") for path in place.glob("libggml-cpu.so"))


def run(command, **variables):
    """What a program prints, on both streams."""
    variables["OMP_WAIT_POLICY"] = "passive"  # spinning threads crawl beside other tests
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log behind
        done = subprocess.run(
            list(map(str, command)), env=environment, cwd=folder, errors="replace", **streams
        )
    assert done.returncode == 0, done.stdout[-3000:]
    return done.stdout


def adapter_line(output):
    (line,) = re.findall(r"rowloom: .*", output)
    return line


def predictions(program, model, folder, options=(), context=64, tokens=256, **variables):
    """The tokens that llama-perplexity scores, the log-probabilities before each, and its output.

    They come from the file that it saves, as it can exit before its last lines are printed.
    """
    text, saved, chunks = folder / "text.txt", folder / "logits", tokens // context
    text.write_text(TEXT, encoding="utf-8")
    sizes = ["-c", context, "-b", context, "--chunks", chunks, "-t", 2]
    command = [program, "-m", model, "-f", text, *sizes, "--kl-divergence-base", saved, *options]
    output = run(command, **variables)
    with saved.open("rb") as file:
        _, size, _ = np.fromfile(file, "i4", 3, offset=8)
        scored = np.fromfile(file, "i4", tokens).reshape(chunks, context)[:, context // 2 + 1 :].ravel()
        rows = np.fromfile(file, [("scale", "f4"), ("lowest", "f4"), ("codes", "u2", size + size % 2)])
    saved.unlink()
    assert len(rows) == len(scored)
    return scored, rows["codes"][:, :size] * rows["scale"][:, None] + rows["lowest"][:, None], output


def divergence(program, model, adapter, folder, options=(), only_adapted=()):
    """The mean KL divergence with the adapter from without, and the adapter's line."""
    _, stock, _ = predictions(program, model, folder, options)
    _, adapted, output = predictions(program, model, folder, [*options, *only_adapted], LD_PRELOAD=adapter)
    return abs((np.exp(stock) * (stock - adapted)).sum(1).mean()), adapter_line(output)
