"""docs/tutorial.md, run as it is written. A tiny model stands in the place of the one that it downloads."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tiny_checkpoint import make_model, save_model

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_every_step_runs_and_the_new_format_stays_near_the_model(tmp_path):
    (tmp_path / "HuggingFaceTB").mkdir()
    save_model(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct", *make_model("llama"))
    [definition] = blocks("python")
    (tmp_path / "b5.py").write_text(definition)
    programs = 'python() { "$PYTHON" "$@"; }; codegen() { python -m rowloom.codegen "$@"; }\n'

    result = subprocess.run(
        ["bash", "-ec", programs + "".join(blocks("sh"))],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )

    assert result.returncode == 0, result.stderr
    assert re.search(r"B5 +ok, also as B5_W", result.stdout)
    assembly = "".join(path.read_text() for path in tmp_path.glob("b5/kernels/*B5*.s"))
    assert re.search(r"vpermb|vpshufb|tbl", assembly)
    ours, usual = map(float, re.findall(r"Mean KL divergence: ([\d.]+)", result.stdout))
    assert 0 < ours < 1.5 * usual
    sizes = [(tmp_path / name).stat().st_size for name in ("smol-b5.gguf", "smol-q5_0.gguf")]
    assert 0 < sizes[0] - sizes[1] < 256
