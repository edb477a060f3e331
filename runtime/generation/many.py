"""Run many sequences in each step, so that they share the reading of the weights."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.answer import Answer, check_characters, check_length, prompt_tokens, token_ids
from rowloom.runtime.generation.context import Logits, common_prefix, evaluate_prompt, exact_cut
from rowloom.runtime.generation.loop import LanguageModel
from rowloom.runtime.generation.sampling import Sampling
from rowloom.runtime.native.abi import FEW_TOKENS

MAX_HELD_TOKENS = 1 << 13  # no further answer starts while those under way hold this many
MAX_STATE_BYTES = 1 << 30  # of the recurrent layers of all sequences under way
LOGITS_AT_ONCE = 1 << 24  # 64 MB, for any vocabulary
MAX_SCORED_TOGETHER = 32

Text = str | Sequence[int]


def generate_many(
    model: LanguageModel,
    prompts: Iterable[Text],
    sampling: Sampling,
    max_tokens: int | None,
    stop: str | Sequence[str],
) -> list[str]:
    """The text that `complete` gives for each prompt. The model's own context is left as it is."""
    all_tokens = [prompt_tokens(prompt, model.tokenizer, model) for prompt in _each(prompts, "prompts")]
    # In sorted order, each prompt shares the most that it can with the one before.
    waiting = deque(sorted(range(len(all_tokens)), key=all_tokens.__getitem__))
    texts = [""] * len(all_tokens)
    running: dict[int, Answer] = {}
    start = model.sequence()  # holds what the next prompts have in common
    most_running = _affordable(model, FEW_TOKENS)
    while waiting or running:
        with model.lock:
            if waiting and _has_room(list(running.values()), most_running, all_tokens[waiting[0]]):
                index = waiting.popleft()
                prompt, following = all_tokens[index], all_tokens[waiting[0]] if waiting else []
                running[index] = answer = Answer(model, model.tokenizer, prompt, sampling, max_tokens, stop)
                if not answer.ending:
                    answer.sequence = _branch(start, prompt, following)
                    answer.choose(evaluate_prompt(answer.sequence, prompt)[0])
            else:
                model.speculation.step(list(running.values()))
        for index in [index for index, answer in running.items() if answer.ending]:
            texts[index] = running.pop(index).transcript.text("answer")
    return texts


def _branch(start: LanguageModel, prompt: list[int], following: list[int]) -> LanguageModel:
    """A sequence for `prompt`. First `start` reads on as far as the following prompt agrees with it."""
    shared = exact_cut(start, common_prefix(prompt, following), len(prompt))
    if shared > common_prefix(start.tokens, prompt):
        evaluate_prompt(start, prompt[:shared])
    return start.fork()


def _affordable(model: LanguageModel, sequences: int) -> int:
    """So many sequences, or as many as their recurrent states leave room for."""
    return max(1, min(sequences, MAX_STATE_BYTES // max(1, model.sequence_bytes)))


def _has_room(running: list[Answer], most_running: int, prompt: list[int]) -> bool:
    if len(running) in (0, most_running):
        return not running
    histories = [*(answer.history for answer in running), prompt]
    shared = common_prefix(histories[0], prompt)  # held once, for all of them
    return shared + sum(len(history) - shared for history in histories) <= max(MAX_HELD_TOKENS, 2 * shared)


def score(model: LanguageModel, prompt: Text, continuations: Iterable[Text]) -> list[float]:
    """The log-probability of each continuation after the prompt. The model's own context is left as it is."""
    start = prompt_tokens(prompt, model.tokenizer, model)
    endings = [_continuation_tokens(model, each) for each in _each(continuations, "continuations")]
    check_length(len(start) + max(map(len, endings), default=0) - 1, model)
    reader = model.sequence()
    after_prompt = _log_probabilities(reader.evaluate(start)[0])
    scores = [float(after_prompt[ending[0]]) if ending else 0.0 for ending in endings]

    sequences: dict[int, LanguageModel] = {}
    most_tokens = max(1, min(model.batch, LOGITS_AT_ONCE // model.vocabulary))
    for stretches in _steps(endings, most_tokens, _affordable(model, MAX_SCORED_TOGETHER)):
        for index in [index for index in sequences if index < stretches[0][0]]:
            sequences.pop(index).close()  # before the next ones take memory
        sequences = {index: sequences.get(index) or reader.fork() for index, _, _ in stretches}
        parts = [
            (sequences[index], endings[index][first:end], end - first) for index, first, end in stretches
        ]
        for (index, first, end), logits in zip(stretches, model.evaluate_many(parts), strict=True):
            for row, target in zip(logits, endings[index][first + 1 : end + 1], strict=True):
                scores[index] += float(_log_probabilities(row)[target])
    return scores


def _steps(endings: list[list[int]], size: int, most_stretches: int) -> Iterator[list[tuple[int, int, int]]]:
    """Steps of up to `size` tokens, as (continuation, first token, end). A last token needs no evaluation."""
    stretches, room = [], size
    for index, ending in enumerate(endings):
        first = 0
        while first < len(ending) - 1:
            end = min(first + room, len(ending) - 1)
            stretches.append((index, first, end))
            room, first = room - (end - first), end
            if not room or len(stretches) == most_stretches:
                yield stretches
                stretches, room = [], size
    if stretches:
        yield stretches


def _log_probabilities(logits: Logits) -> Logits:
    top = float(logits.max())
    if not math.isfinite(top):
        raise RowloomError("the model's output is not finite; its weights are damaged, so get it again")
    shifted = logits - top
    shifted -= math.log(np.exp(shifted).sum())
    return shifted


def _continuation_tokens(model: LanguageModel, continuation: Text) -> list[int]:
    if isinstance(continuation, str):
        check_characters(len(continuation), model)
        return model.tokenizer.encode_continuation(continuation)
    return token_ids(continuation, model)


def _each(texts: Iterable[Text], name: str) -> Iterator[Text]:
    wrong = RowloomError(f"{name} must be a list of texts or of token lists; put a single one in a list")
    if isinstance(texts, str):
        raise wrong
    for text in texts:
        if not isinstance(text, Iterable):
            raise wrong
        yield text
