"""Decide how many tokens to guess, and run the step that checks them.

A guess adds a token if it and all guesses before it are right. It is made if that chance is worth more than
the tokens that its time would yield at the present rate. Where no guess is, a step has one token, as usual.
"""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

from rowloom.runtime.generation.answer import Answer
from rowloom.runtime.generation.context import ModelSequence
from rowloom.runtime.generation.drafting.drafter import Drafter, Guess, NewDrafter
from rowloom.runtime.generation.drafting.estimates import RETRY_SHARE, StepCosts, TrackRecord
from rowloom.runtime.generation.drafting.lookup import LookupDrafter, NgramTable
from rowloom.runtime.native.abi import FEW_TOKENS

RATE_MEMORY = 0.97


@dataclass
class _Draft:
    """The guesses for one answer in one step."""

    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a guess and all before it are right
    offers: list[list[tuple[TrackRecord, Guess]]] = field(default_factory=list)  # from all drafters asked


class Speculation:
    """Advances answers, with the drafters of one model and what has been learned about them.

    Look-up is asked first, since it is free. `drafter` is a costlier one, such as a smaller model.
    """

    def __init__(self, lookup: bool = False, drafter: NewDrafter | None = None) -> None:
        self._lookup, self._drafter = lookup, drafter
        self.forget()

    def forget(self) -> None:
        """Start afresh, as if the model had said nothing yet."""
        table = NgramTable()
        self._makers: list[NewDrafter] = [lambda: LookupDrafter(table)] if self._lookup else []
        self._makers += [self._drafter] if self._drafter else []
        self._records = [TrackRecord() for _ in self._makers]
        self._drafters: weakref.WeakKeyDictionary[ModelSequence, list[Drafter]] = weakref.WeakKeyDictionary()
        self._costs = StepCosts()
        self._steps = 0
        self._mean_tokens = self._mean_cost = 1.0  # of a step, relative to one without guesses
        self._drafting = 0.0  # seconds, in this step

    def step(self, answers: Sequence[Answer]) -> int:
        """Add one token or more to each of up to FEW_TOKENS answers, and return how many in all.

        An answer at the end of its `room` takes a step alone. LongRoPE evaluates its whole context again
        there, and so large a step would change the others' logits.
        """
        answers = [answer for answer in answers if answer.sequence.room == 1][:1] or answers
        try:
            drafts = self._draft_all(answers)
            parts = [
                (answer.sequence, [answer.history[-1], *draft.tokens], 1 + len(draft.tokens))
                for answer, draft in zip(answers, drafts, strict=True)
            ]
            start = time.perf_counter()
            logits = answers[0].sequence.evaluate_many(parts)
            seconds = time.perf_counter() - start

            added = 0
            for answer, draft, rows in zip(answers, drafts, logits, strict=True):
                for index in range(len(rows)):
                    token = answer.choose(rows[index])
                    added += 1
                    # Even a guess that was not worth checking is judged, if the token becomes known.
                    for record, guess in draft.offers[index] if index < len(draft.offers) else ():
                        record.record_outcome(guess.confidence, guess.token == token)
                    if answer.ending or draft.tokens[index : index + 1] != [token]:
                        break
        finally:
            for answer in answers:
                answer.drop_guesses()
        if self._makers:  # or else the costs never get ready, and nothing is guessed
            self._record_step(len(answers), sum(outputs for _, _, outputs in parts), added, seconds)
        return added

    def _draft_all(self, answers: Sequence[Answer]) -> list[_Draft]:
        self._drafting = 0.0
        if not self._costs.is_ready:
            return [_Draft() for _ in answers]
        plain, costs = len(answers), self._costs.relative
        rate = max(1.0, self._mean_tokens / self._mean_cost) * plain / costs[plain]
        drafts = [self._draft(answer, plain, rate) for answer in answers]

        # The likeliest guesses of all answers get the places in the step, as many as gain the most.
        ranked = [(chance, draft) for draft in drafts for chance in draft.chances]
        if not ranked:
            return drafts
        ranked.sort(key=lambda pair: -pair[0])
        expected, best_gain, count = 0.0, 0.0, 0
        for size, (chance, _) in enumerate(ranked[: FEW_TOKENS - plain], plain + 1):
            expected += chance
            if (gain := expected - rate * (costs[size] - costs[plain])) > best_gain:
                best_gain, count = gain, size - plain
        for _, draft in ranked[count:]:
            draft.tokens.pop()
        return drafts

    def _draft(self, answer: Answer, plain: int, rate: float) -> _Draft:
        """Guess on while the next token may be worth its place. `rate` is in tokens for a unit of cost."""
        draft, text = _Draft(), answer.history
        settled, reach = len(text), 1.0
        most_guesses = min(answer.room, answer.sequence.room, answer.sequence.batch) - 1
        try:
            for size in range(plain, min(FEW_TOKENS, plain + most_guesses)):
                price = rate * self._costs.further[size]
                offers, token, chance = self._ask(answer, settled, reach, price, rate)
                draft.offers.append(offers)
                reach *= chance
                if reach <= price or token in answer.tokenizer.ends:
                    break
                draft.tokens.append(token)
                draft.chances.append(reach)
                text.append(token)
        finally:
            del text[settled:]
            if self._drafter:
                answer.drop_guesses()
        return draft

    def _ask(
        self, answer: Answer, settled: int, reach: float, price: float, rate: float
    ) -> tuple[list[tuple[TrackRecord, Guess]], int, float]:
        """The offers of the drafters that are worth asking, and the likeliest token with its chance."""
        if (drafters := self._drafters.get(answer.sequence)) is None:
            drafters = self._drafters[answer.sequence] = [make() for make in self._makers]
        offers, token, chance = [], 0, 0.0
        for drafter, record in zip(drafters, self._records, strict=True):
            is_free = isinstance(drafter, LookupDrafter)
            if not is_free:
                cost = record.seconds / self._costs.unit
                gain = (1 - chance) * (reach * record.mean_chance - price)
                is_due = reach == 1 and (self._steps - record.last_asked) * RETRY_SHARE > cost
                if gain <= rate * cost and not is_due:
                    continue
            start = time.perf_counter()
            guess = drafter.guess(answer.sequence, answer.history, settled, answer.sampler)
            if not is_free:
                record.record_time(time.perf_counter() - start)
                record.last_asked = self._steps
                self._drafting += record.seconds
            if guess:
                offers.append((record, guess))
                if (own := record.chance(guess.confidence)) > chance:
                    token, chance = guess.token, own
        return offers, token, chance

    def _record_step(self, plain: int, size: int, added: int, seconds: float) -> None:
        self._steps += 1
        self._costs.record(size, seconds)
        costs = self._costs
        cost = (costs.relative[size] + self._drafting / costs.unit) / costs.relative[plain]
        self._mean_tokens = RATE_MEMORY * self._mean_tokens + (1 - RATE_MEMORY) * added / plain
        self._mean_cost = RATE_MEMORY * self._mean_cost + (1 - RATE_MEMORY) * cost
