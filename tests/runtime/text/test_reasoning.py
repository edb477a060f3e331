import pytest

from outside import outside
from rowloom.runtime.generation.loop import reply
from rowloom.runtime.generation.sampling import Sampling
from tiny_text import Reciter, vocabulary_with

QUESTION = [{"role": "user", "content": "Hello there"}]
GEMMA = {"<|turn>": 3, "<turn|>": 3, "<|think|>": 3, "<|channel>": 4, "<channel|>": 4}
HARMONY = dict.fromkeys(["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"], 3)
MISTRAL = dict.fromkeys(["[THINK]", "[/THINK]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], 3)
THOUGHT = "<think>\nI weave</think>\n\nthe rows"
GEMMA_THOUGHT = "<|channel>thought\nI weave<channel|>the rows<turn|>"
HARMONY_THOUGHT = (
    "<|channel|>analysis<|message|>I weave<|end|>"
    "<|start|>assistant<|channel|>final<|message|>the rows<|return|>"
)


def answer_to(script, added, template=None, variables=None, **options):
    model = Reciter(script, keys=vocabulary_with(added), context=4000)
    model.chat_template.source = template or model.chat_template.source
    generation = reply(model, QUESTION, Sampling(0), variables=variables, **options)
    return "".join(generation), generation, model


@pytest.mark.parametrize(
    ("script", "added"),
    [
        (THOUGHT, {}),
        ("[THINK]I weave[/THINK]the rows", MISTRAL),
        (GEMMA_THOUGHT, GEMMA),
        (HARMONY_THOUGHT, HARMONY),
    ],
    ids=["think", "mistral", "gemma4", "gpt-oss"],
)
def test_reasoning_is_kept_apart_and_nothing_is_lost(script, added):
    text, generation, _ = answer_to(script, added)
    assert (generation.reasoning, text, generation.ending) == ("I weave", "the rows", "end")
    assert answer_to(script, added, special=True)[0].removesuffix("<|im_end|>") == script


def test_a_template_can_open_the_reasoning():
    text, generation, _ = answer_to("I weave</think>the rows", {}, "{{ messages[0].content }}<think>\n")
    assert (generation.reasoning, text) == ("I weave", "the rows")


def test_an_answer_can_talk_about_the_tags():
    assert answer_to("Use <think> and </think>.", {})[0] == "Use <think> and </think>."


def test_a_stop_string_can_end_the_reasoning():
    text, generation, _ = answer_to(THOUGHT, {}, stop="</think>")
    assert (generation.reasoning, text, generation.ending) == ("I weave", "", "stop")


@pytest.mark.parametrize(
    ("name", "added", "variables", "script", "in_prompt"),
    [
        ("Qwen3.5-4B", {}, {}, THOUGHT.removeprefix("<think>\n"), "assistant\n<think>\nI"),
        ("Qwen3.5-4B", {}, {"enable_thinking": False}, "the rows", "<think>\n\n</think>\n\nthe"),
        ("google-gemma-4-31B-it", GEMMA, {}, "the rows<turn|>", "<|channel>thought\n<channel|>the"),
        ("google-gemma-4-31B-it", GEMMA, {"enable_thinking": True}, GEMMA_THOUGHT, "<|think|>"),
        ("openai-gpt-oss-120b", HARMONY, {"reasoning_effort": "low"}, HARMONY_THOUGHT, "Reasoning: low"),
        ("HuggingFaceTB-SmolLM3-3B", {}, {}, THOUGHT, "Mode: /think"),
        ("HuggingFaceTB-SmolLM3-3B", {}, {"enable_thinking": False}, "the rows", "Mode: /no_think"),
        ("LFM2-8B-A1B", {}, {}, "the rows", "Hello there<|im_end|>\n<|im_start|>assistant\nthe"),
        ("LFM2.5-8B-A1B", {}, {}, THOUGHT, "Hello there<|im_end|>\n<|im_start|>assistant\n<think>"),
        (
            "mistralai-Ministral-3-14B-Reasoning-2512",
            MISTRAL,
            {},
            "[THINK]I weave[/THINK]the rows</s>",
            "[/INST]",
        ),
    ],
)
def test_the_real_templates(name, added, variables, script, in_prompt):
    template = outside("LLAMA_CPP_VOCABULARIES", f"templates/{name}.jinja").read_text()
    text, generation, model = answer_to(script, added, template, variables)
    assert (text, generation.reasoning) == ("the rows", "I weave" if "weave" in script else "")
    assert in_prompt in model.tokenizer.decode(model.tokens, special=True)

    said = {"role": "assistant", "content": text, "reasoning_content": generation.reasoning}
    again = model.chat_template.encode([*QUESTION, said, *QUESTION], variables=variables)
    turns = model.tokenizer.decode(again, special=True)
    assert (turns.count("Hello there"), turns.count("the rows"), turns.count("I weave")) == (2, 1, 0)
