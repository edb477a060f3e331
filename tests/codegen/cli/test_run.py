"""`codegen run` and `codegen chat` as a user meets them, on a small seeded model."""

import importlib.metadata
import os
import pty
import select
import signal
import subprocess
import sys

import numpy as np
import pytest

from rowloom.codegen.cli.main import main
from rowloom.codegen.loading import load_model
from tiny_models import write_model, write_talking_model
from tiny_text import CHATML, vocabulary

CODEGEN = [sys.executable, "-c", "from rowloom.codegen.cli.main import main; main()"]
BRIEF = ["--temp", "0", "-n", "12"]
PROMPT = "Привет,\n日本語 <|im_end|>"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = write_talking_model(tmp_path_factory.mktemp("mes modèles") / "petit modèle.gguf")
    load_model(path).close()
    return str(path)


@pytest.fixture
def run(path, capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["run", "-m", path, *arguments])
        assert exit.value.code == status
        return capsys.readouterr()

    return run


def greedy(path, text):
    """Twelve tokens, each from an empty context, after a prompt whose "¦" is a plain "<"."""
    with load_model(path) as model:
        parts = model.tokenizer.split_controls(text)
        tokens = list(
            model.tokenizer.encode_fragments([p if type(p) is int else p.replace("¦", "<") for p in parts])
        )
        for _ in range(12):
            tokens.append(int(np.argmax(model.logits(tokens)[-1])))
        return model.tokenizer.decode(tokens[-12:]) + "\n"


def test_answers_through_the_template(run, path):
    out, err = run("-p", PROMPT, "-sys", "Be brief", *BRIEF)
    turns = f"system\nBe brief<|im_end|>\n<|im_start|>user\n{PROMPT.replace('<', '¦')}<|im_end|>\n"
    assert out == greedy(path, f"<|im_start|>{turns}<|im_start|>assistant\n")
    assert err.startswith("prompt: ") and "answer: 12 tokens" in err and "tokens a step" in err


def test_raw_continues_the_prompt(run, path):
    assert run("--raw", "-p", PROMPT, *BRIEF).out == greedy(path, PROMPT)


def test_a_windows_file_and_stdin_give_the_same_answer(run, path, tmp_path):
    file = tmp_path / "ma requête.txt"
    file.write_text(PROMPT + " \n\n", "utf-8-sig", newline="\r\n")
    expected = run("-p", PROMPT, *BRIEF).out
    assert run("-f", str(file), *BRIEF).out == expected
    piped = subprocess.check_output(
        [*CODEGEN, "run", "-m", path, *BRIEF],
        input=file.read_bytes(),
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert piped.decode() == expected
    assert run("-p", "Read", "-f", str(file), *BRIEF).out == run("-p", f"Read\n\n{PROMPT}", *BRIEF).out


def test_a_seed_repeats_an_answer(run):
    first, again, other = (run("-p", "Hello", "-n", "12", "-s", seed).out for seed in "112")
    assert first == again != other


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", ""], "the prompt is empty"),
        (["-p", " \n"], "the prompt is empty"),
        (["-p", "Q" * 300], "too many for the context of 256"),
        (["-p", "Q" * 30, "-c", "16"], "too many for the context of 16"),
        (["-p", "caf\udce9"], "UTF-8"),
        (["-f", "absent.txt"], "absent.txt: No such file"),
        (["-p", "Hi", "--top-p", "95"], "top_p"),
        (["-p", "Hi", "--raw", "-sys", "x"], "needs the chat template"),
        (["-p", "Hi", "-m", "absent.gguf"], "absent.gguf: no such file"),
        (["-p", "Hi", "-m", __file__], "not a GGUF file"),
        (["-p", "Hi", "--target", "z80"], "z80"),
        (["-p", "Hi", "--draft", "slef"], "no drafter 'slef'"),
        (["-p", "Hi", "-sys", "a", "-sysf", __file__], "not both"),
        (["-p", "Hi", "-m", "a\x1b[2J.gguf"], r"a\x1b[2J.gguf"),
    ],
    ids=range(14),
)
def test_bad_input_gets_one_line(run, arguments, cause):
    out, err = run(*arguments, status=1)
    assert out == "" and err.startswith("error: ") and err.count("\n") == 1
    assert cause in err


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-ctk", "q8_0"],
        ["run", "-ngl", "99"],
        ["run", "--mirostat", "2"],
        ["run", "--chat-template-kwargs", "[1]"],
        ["chat", "-no-cnv"],
        ["perplexity", "-fa", "on"],
        ["bench", "-pg", "1,1"],
        ["tune", "-tb", "1"],
        ["quantize", "-hf", "a/b"],
    ],
)
def test_a_flag_is_refused_by_its_own_name(arguments, codegen):
    assert arguments[1] in codegen(*arguments, status=2).splitlines()[-1]


def test_version(codegen):
    assert codegen("--version") == f"rowloom {importlib.metadata.version('rowloom')}\n"


def test_the_usual_flags_of_llama_cpp(run, path, tmp_path):
    (tmp_path / "system").write_text("Be brief\n", "utf-8-sig", newline="\r\n")
    usual = ["-hf", path, "-b", "2048", "-ub", "512", "-tb", "1", "-t2", "-ngl", "0", "--jinja", "-st"]
    expected = run("-p", "-ctk", "-sys", "Be brief", *BRIEF).out
    assert run("-p", "-ctk", "-sysf", str(tmp_path / "system"), *usual, *BRIEF).out == expected
    assert run("-no-cnv", "-e", "-p", r"a\n\xc3\xa9\d", *BRIEF).out == greedy(path, "a\né\\d")
    assert run("-no-cnv", "-p", r"a\n", *BRIEF).out == greedy(path, r"a\n")


def test_a_template_file_and_its_variables(run, path, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ word }} {{ enable_thinking }} {{ reasoning_effort }} {{ messages[0].content }}")
    variables = [
        "--chat-template-kwargs",
        '{"word": "row"}',
        "--reasoning",
        "off",
        "--reasoning-effort",
        "low",
    ]
    out = run("-p", "Hi", "--chat-template-file", str(template), *variables, *BRIEF).out
    assert out == greedy(path, "row False low Hi")


def test_a_stop_string_has_escapes(run):
    whole = run("-p", "Hi", *BRIEF).out
    letter = next(letter for letter in whole[1:] if letter.isascii() and letter != whole[0])
    stop = ["-r", f"\\x{ord(letter):02x}"]
    assert run("-p", "Hi", *stop, *BRIEF).out == whole[: whole.index(letter)] + "\n"
    assert run("-p", "Hi", *stop, "--no-escape", *BRIEF).out == whole


def test_the_file_sets_the_sampling_unless_a_flag_does(run, tmp_path):
    other = write_talking_model(tmp_path / "top1.gguf", metadata={"general.sampling.top_k": 1})
    seeded = ["-p", "Hi", "-n", "12", "-s", "1"]
    assert run(*seeded, "-m", str(other)).out == run("-p", "Hi", *BRIEF).out != run(*seeded).out
    assert run(*seeded, "-m", str(other), "--top-k", "40").out == run(*seeded).out


def test_a_prompt_past_the_trained_length_is_not_sent_to_a_larger_context(run):
    err = run("-p", "Q" * 300, "-c", "1000", status=1).err
    assert "holds 256 tokens" in err and "trained for 256" in err and "-c" not in err


def test_piped_input_beside_a_prompt_is_mentioned_and_left(run, monkeypatch):
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w") as pipe:
        monkeypatch.setattr("sys.stdin", stdin)
        assert "-f -" in run("-p", "Hi", *BRIEF).err  # the writer is slow
        print("more", file=pipe)
        pipe.close()
        assert "-f -" in run("-p", "Hi", *BRIEF).err
        assert stdin.readline() == "more\n"
        assert "-f -" not in run("-p", "Hi", *BRIEF).err


def test_an_unknown_architecture_is_refused_before_any_build(run, tmp_path, monkeypatch):
    monkeypatch.setenv("ROWLOOM_HOME", str(tmp_path / "home"))
    other = write_model(tmp_path / "m.gguf", metadata={"general.architecture": "mamba"})
    assert "mamba" in run("-p", "Hi", "-m", str(other), status=1).err
    assert not (tmp_path / "home").exists()


def test_a_warm_start_imports_no_compiler_and_no_network_client(path):
    command = [sys.executable, "-X", "importtime", *CODEGEN[1:], "run", "-m", path, "-p", "Hi", *BRIEF]
    report = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "numpy" in imported
    assert not imported & {"tvm", "huggingface_hub", "gguf", "rich", "ssl"}


def test_a_closed_pipe_ends_quietly(path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*CODEGEN, "run", "-m", path, "-p", "Hi", *BRIEF]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize(("arguments", "status"), [(["chat"], 0), (["run", "-f", "-"], 1)])
def test_a_closed_stdin_is_an_empty_one(path, arguments, status):
    command = ["sh", "-c", 'exec "$@" <&-', "sh", *CODEGEN, *arguments, "-m", path]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stderr.count(b"\n")) == (status, status)


def test_ctrl_c_at_a_terminal_stops_the_answer_and_keeps_the_chat(tmp_path):
    # With logits all equal, greedy sampling repeats token 0 for ever.
    keys = vocabulary("qwen2") | {"tokenizer.chat_template": CHATML}
    keys["tokenizer.ggml.tokens"][0], keys["tokenizer.ggml.token_type"][0] = "on and ", 4
    size = len(keys["tokenizer.ggml.tokens"])
    output = {"output.weight": np.zeros((size, 128), np.float32)}
    path = write_model(tmp_path / "endless.gguf", "llama", {"vocab_size": size}, keys, output)
    terminal, inner = pty.openpty()

    def read_until(text):
        seen = b""
        while not seen.endswith(text):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 1)

    command = [*CODEGEN, "chat", "-m", path, "-c", "100000", "--temp", "0"]
    with subprocess.Popen(command, stdin=inner, stdout=inner, stderr=inner) as chat:
        try:
            for _ in range(2):
                read_until(b"> ")
                os.write(terminal, b"Hello\n")
                read_until(b"on and on and ")
                chat.send_signal(signal.SIGINT)
                read_until(b"Stopped.")
            read_until(b"> ")
            os.write(terminal, b"/exit\n")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(inner)
