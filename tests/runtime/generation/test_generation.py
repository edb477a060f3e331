import pytest

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import complete, reply
from rowloom.runtime.generation.sampling import Sampling
from tiny_text import Reciter, vocabulary, vocabulary_with

GREEDY = Sampling(temperature=0)
QUESTION = [{"role": "user", "content": "Hello there"}]


def test_streams_whole_characters_until_the_end_token():
    answer = complete(Reciter("한국"), "Hello there", GREEDY)
    assert (list(answer), len(answer.tokens), answer.ending) == (["한", "국"], 6, "end")


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_computes_no_more_than_max_tokens(limit):
    model = Reciter("QZQZQZ")
    answer = complete(model, "Hello there", GREEDY, limit)
    assert ("".join(answer), answer.ending, len(model.batches)) == ("QZQZQZ"[:limit], "max_tokens", limit)


def test_ends_when_the_context_is_full():
    answer = complete(Reciter("QZQZQZ", context=4), [20, 21], GREEDY)
    assert ("".join(answer), answer.ending) == ("QZQ", "context")


@pytest.mark.parametrize(
    ("stop", "text", "ending"),
    [
        ("QZ", "one Q", "stop"),
        (["two", "QQZ"], "one ", "stop"),
        ("one", "", "stop"),
        ("QQQ", "one QQZ two", "end"),
        ("two three", "one QQZ two", "end"),
    ],
)
def test_a_stop_string_is_never_shown_and_a_near_miss_is(stop, text, ending):
    answer = complete(Reciter("one QQZ two"), "Hello there", GREEDY, stop=stop)
    assert ("".join(answer), answer.ending) == (text, ending)


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "one "),
        (" <|im_start|>user", "one"),
        ("<think>", "one user "),
        ("start", None),
        (" u", "one"),
    ],
)
def test_a_stop_string_may_hold_a_control_token(stop, text):
    answer = complete(Reciter("one <|im_start|>user <think>two"), "Hello there", GREEDY, stop=stop)
    assert ("".join(answer), answer.ending) == ((text, "stop") if text else ("one user <think>two", "end"))


def test_special_shows_control_tokens():
    script, keys = "[THINK]draft[/THINK]answer", vocabulary_with({"[THINK]": 3, "[/THINK]": 3})
    for start in (
        lambda m: complete(m, "Hi", GREEDY, special=True),
        lambda m: reply(m, QUESTION, GREEDY, special=True),
    ):
        assert "".join(start(Reciter(script, keys=keys))) == f"{script}<|im_end|>"


def test_a_second_turn_evaluates_only_what_is_new():
    model = Reciter("Hello", "rows")
    first = "".join(reply(model, QUESTION, GREEDY))
    held = list(model.tokens)
    messages = [*QUESTION, {"role": "assistant", "content": first}, *QUESTION]
    second = reply(model, messages, GREEDY)
    assert "".join(second) == "rows"
    assert second.reused_tokens == len(held)
    assert model.tokens == model.chat_template.encode(messages) + second.tokens


@pytest.mark.parametrize(
    ("shared", "length", "invariant", "batches"),
    [
        (40, 70, True, [30]),
        (40, 42, True, [17]),  # not a small step, whose bits would differ
        (10, 70, True, [53, 17]),
        (10, 12, True, [12]),
        (80, 100, False, [36]),
    ],
)
def test_a_changed_prompt_is_evaluated_from_where_its_bits_allow(shared, length, invariant, batches):
    model = Reciter("", "", "", "")
    model.batch, model.batch_invariant = 64, invariant
    list(complete(model, [20] * 90, GREEDY))
    model.batches.clear()
    prompt = [20] * shared + [30] * (length - shared)
    list(complete(model, prompt, GREEDY))
    assert (list(map(len, model.batches)), model.tokens) == (batches, prompt)


def test_two_answers_read_in_turns_evaluate_each_prompt_once():
    model = Reciter("QZQZ", "ZQZQ")
    first, second = complete(model, [20] * 30, GREEDY), complete(model, [30] * 30, GREEDY)
    assert list(map("".join, zip(first, second, strict=True))) == ["QZ", "ZQ", "QZ", "ZQ"]
    assert sum(map(len, model.batches)) == 2 * (30 + 4)
    assert model.tokens == [30] * 30 + second.tokens


def test_a_reply_lacks_the_space_that_sentencepiece_puts_first():
    assert "".join(reply(Reciter("Hello", keys=vocabulary()), QUESTION, GREEDY)) == "Hello"
    assert "".join(complete(Reciter("Hello", keys=vocabulary()), "Say", GREEDY)) == " Hello"


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([20] * 11, {}, "11 tokens are too many for the context of 10"),
        ("x" * 10**7, {}, "10000000 characters"),
        ("x", {"max_tokens": -1}, "max_tokens"),
        ("x", {"stop": [""]}, "stop string"),
    ],
    ids=range(6),
)
def test_refuses_a_bad_request_before_the_first_piece_is_read(prompt, options, cause):
    with pytest.raises(RowloomError, match=cause):
        complete(Reciter(context=10, keys=vocabulary("llama-bpe")), prompt, GREEDY, **options)


@pytest.mark.parametrize(
    ("context", "length", "advised"), [(10, 50, True), (10, 101, False), (100, 101, False)]
)
def test_a_larger_context_is_advised_only_within_the_trained_length(context, length, advised):
    model = Reciter(context=context)
    model.trained_context = 100
    with pytest.raises(RowloomError, match="raise the context" if advised else "trained for 100$"):
        complete(model, [20] * length, GREEDY)
