"""Guess that the text goes on as it did when its last few tokens occurred before."""

from rowloom.runtime.generation.context import ModelSequence, common_prefix
from rowloom.runtime.generation.drafting.drafter import Guess
from rowloom.runtime.generation.sampling import Sampler

# For a match of so many tokens, the chance that the same token follows, by how often it has: with other
# tokens in between, once, twice, and more often.
CONFIDENCE = {
    1: (0.1, 0.3, 0.5, 0.7),
    2: (0.25, 0.5, 0.6, 0.8),
    3: (0.25, 0.6, 0.75, 0.85),
    5: (0.35, 0.7, 0.8, 0.9),
    8: (0.5, 0.85, 0.9, 0.95),
    14: (0.6, 0.95, 0.95, 0.95),
}
MAX_STRENGTH = 3
MAX_ENTRIES = 1 << 18  # in each of two tables, at about 100 bytes each


class NgramTable:
    """For each run of tokens, by its hash, the token that follows it. All sequences of a model share one.

    When the table is full, the older half is forgotten.
    """

    def __init__(self) -> None:
        self._recent: dict[int, int] = {}  # the token, times 4, plus its strength
        self._older: dict[int, int] = {}

    def learn(self, text: list[int], start: int, stop: int) -> None:
        """Note what each token of `text[start:stop]` follows."""
        for end in range(max(1, start), stop):
            if len(self._recent) >= MAX_ENTRIES:
                self._recent, self._older = {}, self._recent
            table, token = self._recent, text[end]
            for order in CONFIDENCE:
                if order > end:
                    break
                key = hash(tuple(text[end - order : end]))
                if key not in table:
                    table[key] = 4 * token + 1
                    continue
                known, strength = divmod(table[key], 4)
                if known == token:
                    table[key] += strength < MAX_STRENGTH
                else:  # a habit survives one exception
                    table[key] = 4 * known + strength - 2 if strength > 1 else 4 * token

    def guess(self, text: list[int]) -> Guess | None:
        """By the longest run at the end of `text` that is known."""
        found = None
        for order, confidences in CONFIDENCE.items():
            key = hash(tuple(text[-order:]))
            entry = self._recent.get(key, self._older.get(key))
            if entry is None or order > len(text):
                break
            found = entry // 4, confidences[entry % 4]
        return Guess(*found) if found else None


class LookupDrafter:
    def __init__(self, table: NgramTable) -> None:
        self._table = table
        self._learned: list[int] = []

    def guess(self, sequence: ModelSequence, text: list[int], settled: int, sampler: Sampler) -> Guess | None:
        if settled == len(text):
            self._learn(text)
        return self._table.guess(text)

    def _learn(self, text: list[int]) -> None:
        known = len(self._learned)
        recent = max(0, known - max(CONFIDENCE))
        if text[recent:known] != self._learned[recent:]:  # another prompt
            known = common_prefix(self._learned, text)
        self._table.learn(text, known, len(text))
        self._learned[known:] = text[known:]
