import json
import sys

import pytest

from tiny_models import write_talking_model

# Answers as ik_llama.cpp's llama-cli does. Only its suffix drafter is fast, and only on edits.
PEER = f"""#!{sys.executable} -IS
import sys
open("main.log", "w")
if "--help" in sys.argv:
    sys.exit("--top-k --spec-type none, ngram-mod, suffix")
if "ngram-mod" in sys.argv:
    sys.exit("out of luck")
prompt = open(sys.argv[sys.argv.index("-f") + 1]).read()
assert prompt.startswith("<|im_start|>user") and prompt.endswith("assistant\\n\\n")
time = (100 if "Edit" in prompt else 500) if "suffix" in sys.argv else 400
sys.exit(f"main: prompt eval time = 1.00 ms / 9 tokens\\nmain:        eval time = {{time}}.00 ms / 20 tokens")
"""


@pytest.fixture
def bench(tmp_path, codegen):
    def bench(name, text, *arguments, status=0):
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
        model = write_talking_model(tmp_path / "model.gguf")
        common = ["-m", model, "--prompts", tmp_path / name, "-n", "9", "-t", "1"]
        return codegen("bench", *common, *arguments, status=status)

    return bench


def test_each_kind_is_compared_with_the_peer_setting_that_suits_it(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peer = tmp_path / "llama-cli"
    peer.write_text(PEER)
    peer.chmod(0o755)
    lines = '{"category": "edit", "turns": ["Edit it", "no"]}\n\n{"category": "chat", "prompt": "Hi"}\n'
    rows = json.loads(bench("p.jsonl", lines, "--against", peer, "-o", "json", "-r", "2"))
    found = [(row["kind"], row["answers"], row["tokens"], row["peer t/s"]) for row in rows]
    assert found == [("edit", 2, 16, 200), ("chat", 2, 16, 50), ("all", 4, 32, pytest.approx(200 / 3))]
    assert rows[0]["fastest peer setting"].endswith("suffix") and len(rows[0]["peers"]) == 2
    assert not (tmp_path / "main.log").exists()


def test_plain_text_has_a_prompt_on_each_line(bench):
    *_, row = bench("p.txt", "Hello\n\n{there}\n", "--draft", "none").splitlines()
    cells = [cell.strip() for cell in row.split("|")]
    assert cells[1:4] == ["prompts", "2", "16"] and cells[5] == "1.00"


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("\n", [], "no prompts"),
        ('{"prompt": "a"}\n[1]', [], "line 2"),
        ('{"prompt": "a"}', ["-d", "9"], "takes"),
    ],
)
def test_bad_input(bench, text, arguments, cause):
    assert cause in bench("p.jsonl", text, *arguments, status=1)
