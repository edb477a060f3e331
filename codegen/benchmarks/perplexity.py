"""How well a model predicts a text, and how close it stays to a reference model."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.model.model import Model

LOGITS_AT_ONCE = 1 << 24  # 64 MB, for any context and vocabulary


@dataclass
class Scores:
    """One value for each predicted token. Without a reference, only the first list fills."""

    surprise: list[float] = field(default_factory=list)  # the negative log-likelihood
    reference_surprise: list[float] = field(default_factory=list)
    divergence: list[float] = field(default_factory=list)  # KL(reference || model)
    same_top: list[float] = field(default_factory=list)


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    return float(np.mean(values)), float(np.std(values)) / math.sqrt(max(1, len(values) - 1))


def split_into_chunks(model: Model, text: str, limit: int | None) -> list[list[int]]:
    """Whole contexts of the text's tokens. As in llama-perplexity, a BOS replaces the first of each."""
    size = model.context
    all_tokens = model.tokenizer.encode_lazily(text, parse_special=False)
    tokens = list(itertools.islice(all_tokens, None if limit is None else limit * size))
    if len(tokens) < size:
        raise RowloomError(
            f"the text has {len(tokens)} tokens, too few for one chunk of {size}; "
            "give more text, or a smaller context (-c)"
        )
    start = model.tokenize("")
    chunks = range(0, len(tokens) - size + 1, size)
    return [start + tokens[first + len(start) : first + size] for first in chunks]


def check_comparable(model: Model, reference: Model) -> None:
    if (model.vocabulary, model.tokenizer.spellings) != (reference.vocabulary, reference.tokenizer.spellings):
        raise RowloomError(
            f"{reference.path} has another vocabulary than {model.path}; compare two files of one model"
        )


def score_chunk(chunk: Sequence[int], model: Model, reference: Model | None, scores: Scores) -> None:
    """Add the predictions of the chunk's second half; the first half is their context."""
    models = [model, reference] if reference else [model]
    for each in models:
        each.rewind(0)
    done, step = 0, max(1, LOGITS_AT_ONCE // model.vocabulary)
    for first in range(len(chunk) // 2, len(chunk) - 1, step):
        end = min(first + step, len(chunk) - 1)
        logits = [each.evaluate(chunk[done:end], end - first) for each in models]
        for target, *rows in zip(chunk[first + 1 : end + 1], *logits, strict=True):
            _score_token(target, models, rows, scores)
        done = end
        del logits, rows


def _score_token(target: int, models: list[Model], rows: list[NDArray[np.float32]], scores: Scores) -> None:
    """Row by row, the passes over the logits stay in the cache."""
    top, _, log_total = _normalise(rows[0], models[0])
    scores.surprise.append(log_total - float(rows[0][target]))
    if len(rows) > 1:
        reference_top, weights, reference_log_total = _normalise(rows[1], models[1])
        expected_gap = float((weights * (rows[1] - rows[0])).sum() / weights.sum())
        scores.reference_surprise.append(reference_log_total - float(rows[1][target]))
        scores.divergence.append(expected_gap - reference_log_total + log_total)
        scores.same_top.append(top == reference_top)


def _normalise(logits: NDArray[np.float32], model: Model) -> tuple[int, NDArray[np.float32], float]:
    """Shift the logits to a maximum of 0. Return its token, their exponentials and the log of their sum."""
    top = int(logits.argmax())
    if not math.isfinite(logits[top]):
        raise RowloomError(f"{model.path} gives logits that are not finite; its weights are damaged")
    logits -= logits[top]
    weights = np.exp(logits)
    return top, weights, math.log(weights.sum())
