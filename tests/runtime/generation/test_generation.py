import pytest

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.loop import complete, reply
from rowloom.runtime.generation.sampling import Sampling
from tiny_text import Reciter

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


def test_a_second_turn_evaluates_only_what_is_new():
    model = Reciter("Hello", "rows")
    first = "".join(reply(model, QUESTION, GREEDY))
    held = list(model.tokens)
    messages = [*QUESTION, {"role": "assistant", "content": first}, *QUESTION]
    second = reply(model, messages, GREEDY)
    assert "".join(second) == "rows"
    assert second.reused_tokens == len(held)
    assert model.tokens == model.chat_template.encode(messages) + second.tokens


@pytest.mark.parametrize(("prompt", "batch"), [([20, 21, 22], [22]), ([20, 30, 22], [30, 22]), ([9], [9])])
def test_a_changed_or_repeated_prompt_rewinds(prompt, batch):
    model = Reciter("", "")
    list(complete(model, [20, 21, 22], GREEDY))
    list(complete(model, prompt, GREEDY))
    assert (model.batches[-1], model.tokens) == (batch, prompt)


def test_an_answer_recovers_its_context_after_another_use_of_the_model():
    model = Reciter("QZ", "", "Z")
    answer = complete(model, [20, 21], GREEDY)
    next(answer)
    list(complete(model, [30, 31, 32], GREEDY))
    list(answer)
    assert model.tokens == [20, 21, *answer.tokens]


def test_a_reply_lacks_the_space_that_sentencepiece_puts_first():
    assert "".join(reply(Reciter("Hello", pre=None), QUESTION, GREEDY)) == "Hello"
    assert "".join(complete(Reciter("Hello", pre=None), "Say", GREEDY)) == " Hello"


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([20] * 11, {}, "11 tokens, too many for the context of 10"),
        ("x" * 10**7, {}, "10000000 characters"),
        ("x", {"max_tokens": -1}, "max_tokens"),
        ("x", {"stop": [""]}, "stop string"),
    ],
    ids=range(6),
)
def test_refuses_a_bad_request_before_the_first_piece_is_read(prompt, options, cause):
    with pytest.raises(RowloomError, match=cause):
        complete(Reciter(context=10, pre="llama-bpe"), prompt, GREEDY, **options)
