import io

import pytest

from rowloom.codegen.cli.conversation import converse
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import opening, reply
from rowloom.runtime.generation.sampling import Sampling
from tiny_text import Reciter

CTRL_C = "<unk>"  # where the reciter raises KeyboardInterrupt


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def talk(monkeypatch):
    def talk(stdin, *scripts):
        """The texts of the conversation as the model last saw it."""
        model, seen = Reciter(*scripts), []

        def answer(messages):
            seen.append([message["content"] for message in messages])
            return reply(model, messages, Sampling(temperature=0))

        piped = isinstance(stdin, bytes)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)) if piped else stdin)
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


def test_ctrl_c_stops_the_answer_and_keeps_the_chat(talk):
    seen = talk(Terminal("one\nearly\ntwo\n"), f"so far{CTRL_C} and more", CTRL_C, "b")
    assert seen == ["Be brief", "one", "so far", "two"]


def test_a_message_over_the_context_costs_only_itself_at_a_terminal(talk, capsys):
    assert talk(Terminal(f"one\n{'Q' * 300}\ntwo\n"), "a", "b") == ["Be brief", "one", "a", "two"]
    assert "too many for the context" in capsys.readouterr().err


@pytest.mark.parametrize(("line", "cause"), [(b"Q" * 300, "context"), (b"caf\xe9", "UTF-8")], ids=range(2))
def test_an_error_ends_a_piped_chat(talk, line, cause):
    with pytest.raises(RowloomError, match=cause):
        talk(line)
