import re

import numpy as np

from rowloom.codegen.loading import formats_in
from rowloom.runtime import Tensor
from rowloom.runtime.gguf.file import GgufFile
from tiny_models import write_model, write_talking_model


def test_info_names_the_target_and_the_formats(codegen, kernels):
    output = codegen("info")
    assert f"Target:         {kernels.target}\n" in output
    assert "Q6_0_R4" in output and "qwen3moe" in output


def test_info_names_each_tensors_kernel(codegen, kernels, tmp_path):
    tensors = {
        "blk.0.attn_q.weight": (8, (128, 128), bytes(128 * 4 * 34)),
        "output.weight": (8, (128, 301), bytes(301 * 4 * 34)),
        "blk.0.ssm_conv1d.weight": np.zeros((128, 4), np.float32),
        "extra.weight": (26, (2, 2), bytes(16)),
    }
    path = write_model(tmp_path / "model.gguf", tensors=tensors)

    def rows(*flags):
        lines = [line for line in codegen("info", "-m", path, *flags).splitlines() if line.startswith("|")]
        return {
            name: rest for name, *rest in ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
        }

    table, target = rows(), kernels.target
    layout = kernels.fastest_layout(Tensor(np.zeros(128 * 4 * 34, np.uint8), "Q8_0", 128, 128)).name
    assert layout != "Q8_0"
    assert table["blk.0.attn_q.weight"] == ["128 x 128", "Q8_0", f"{target} int8 matmul, {layout}"]
    assert (
        table["output.weight"][2]
        == rows("--no-repack")["blk.0.attn_q.weight"][2]
        == f"{target} int8 matmul, Q8_0"
    )
    assert table["token_embd.weight"][2] == f"{target} look-up, F32"
    assert table["blk.0.ssm_conv1d.weight"][2] == f"{target} convolution"
    assert table["extra.weight"][2] == "none"


def test_types_without_kernels_stop_only_what_must_read_them(codegen, tmp_path):
    tensors = {"blk.0.attn_q.weight": (77, (128, 128), bytes(999)), "extra.weight": (26, (2, 2), bytes(16))}
    path = write_talking_model(tmp_path / "model.gguf", tensors)
    assert re.search(r"attn_q.weight .* unknown type 77 +\| none", codegen("info", "-m", path))
    assert formats_in(GgufFile.open(path)) == ["F32"]
    assert "'blk.0.attn_q.weight' is unknown type 77" in codegen("run", "-m", path, "-p", "hi", status=1)
    assert "unknown type 77" in codegen("repack", path, tmp_path / "out.gguf", status=1)
    assert not (tmp_path / "out.gguf").exists()
