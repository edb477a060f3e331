"""Guess from the logits of a cheaper model, with the same noise that the real one samples with."""

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.context import Logits
from rowloom.runtime.generation.drafting.drafter import Guess
from rowloom.runtime.generation.sampling import Sampler
from rowloom.runtime.text.tokenizer import Tokenizer

# The chance that the real model agrees, by the margin of the guess over the next best token.
CONFIDENCE_BY_MARGIN = ((0.3, 0.35), (0.7, 0.45), (1.2, 0.55), (2.0, 0.7), (3.0, 0.8), (4.5, 0.9))
WITHOUT_RIVAL = 0.95


def guess_from_logits(logits: Logits, text: list[int], sampler: Sampler) -> Guess:
    """The guess of any drafter that has logits for the token after `text`."""
    token, margin = sampler.sample_with_margin(logits, text)
    confidence = next((chance for below, chance in CONFIDENCE_BY_MARGIN if margin < below), WITHOUT_RIVAL)
    return Guess(token, confidence)


def shared_vocabulary(tokenizer: Tokenizer, draft: Tokenizer, draft_name: str) -> int:
    """How many tokens both have. Models of one family differ only in special tokens and in padding."""
    for token, (ours, theirs) in enumerate(zip(tokenizer.spellings, draft.spellings, strict=False)):
        if ours != theirs and tokenizer.is_ordinary(token) and draft.is_ordinary(token):
            raise RowloomError(
                f"the draft {draft_name} has another vocabulary: token {token} is {theirs[:40]!r}, "
                f"not {ours[:40]!r}; use a smaller model of the same family"
            )
    return min(len(tokenizer), len(draft))
