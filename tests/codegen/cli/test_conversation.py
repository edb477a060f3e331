import io
import os
import pty

import pytest

from rowloom.codegen.cli.conversation import converse
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import opening, reply
from rowloom.runtime.generation.sampling import Sampling
from tiny_text import Reciter

CTRL_C = "<unk>"  # where the reciter raises KeyboardInterrupt


@pytest.fixture
def talk(monkeypatch):
    def talk(stdin, *scripts):
        """The texts of the conversation as the model last saw it.

        Bytes are piped in. A list is typed at a terminal, one item after each answer.
        """
        model, seen = Reciter(*scripts), []
        keyboard, terminal = pty.openpty()
        typed = [] if isinstance(stdin, bytes) else [*stdin, "/exit\n"]

        def type_next():
            if typed:
                os.write(keyboard, typed.pop(0).encode())

        def answer(messages):
            seen.append([message["content"] for message in messages])
            type_next()
            return reply(model, messages, Sampling(temperature=0))

        with open(keyboard), open(terminal) as inner:
            monkeypatch.setattr("sys.stdin", inner if typed else io.TextIOWrapper(io.BytesIO(stdin)))
            type_next()
            converse(answer, opening("Be brief"))
        return seen[-1]

    return talk


def test_answers_go_to_stdout_and_timings_to_stderr(talk, capsys):
    seen = talk("\ufeffcafé\r\n\r\ntwo\\\r\nlines".encode(), "first", "second")
    assert seen == ["Be brief", "café", "first", "two\nlines"]
    out, err = capsys.readouterr()
    assert out == "first\nsecond\n"
    assert "cached" in err and "tokens/s" in err


def test_clear_keeps_the_system_prompt_and_exit_leaves(talk):
    assert talk(b"one\n/clear\ntwo\n/exit\nthree\n", "a", "b") == ["Be brief", "two"]


def test_commands_never_reach_the_model(talk, capsys):
    assert talk(b"/help\n/claer\n/etc/hosts is what?\n", "a") == ["Be brief", "/etc/hosts is what?"]
    err = capsys.readouterr().err
    assert "/clear  forgets" in err and "no command /claer" in err


def test_pasted_lines_are_one_message(talk):
    pasted = "#define A \\\n\t1\n\n/clear\nlast"
    assert talk([f"{pasted}\n", "two\n"], "a", "b") == ["Be brief", pasted, "a", "two"]


def test_reasoning_goes_to_stderr_and_is_no_part_of_the_answer(talk, capsys):
    assert talk(b"one\ntwo\n", "<think>\nhm</think>\n\nyes", "b") == ["Be brief", "one", "yes", "two"]
    out, err = capsys.readouterr()
    assert out == "yes\nb\n" and err.startswith("hm\nprompt: ")


def test_a_turn_that_ends_while_reasoning_leaves_no_empty_answer(talk, capsys):
    assert talk(b"one\ntwo\n", "<think>\nhm", "b") == ["Be brief", "two"]
    assert "dropped" in capsys.readouterr().err


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(talk):
    seen = talk(["one\n", "early\n", "two\n"], f"so far{CTRL_C} and more", CTRL_C, "b")
    assert seen == ["Be brief", "one", "so far", "two"]


def test_a_message_over_the_context_costs_only_itself_at_a_terminal(talk, capsys):
    assert talk(["one\n", "Q" * 300 + "\n", "two\n"], "a", "b") == ["Be brief", "one", "a", "two"]
    assert "too many for the context" in capsys.readouterr().err


@pytest.mark.parametrize(("line", "cause"), [(b"Q" * 300, "context"), (b"caf\xe9", "UTF-8")], ids=range(2))
def test_an_error_ends_a_piped_chat(talk, line, cause):
    with pytest.raises(RowloomError, match=cause):
        talk(line)
