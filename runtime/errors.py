"""The error that users see."""

import re

# Control codes, the marks that reorder a line, and bytes that were not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class RowloomError(ValueError):
    """Input that rowloom cannot use. The message is one line: the cause, then the way out."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """One line that is safe to show. Messages quote files, whose escape codes a terminal would obey."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], " ".join(text.splitlines()))
