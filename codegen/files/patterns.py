"""The regular expressions with which a user picks tensors by name."""

import re
from collections.abc import Sequence

from rowloom.runtime.errors import RowloomError


def name_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise RowloomError(f"{text!r} is no regular expression ({error}); escape it or fix it") from None


def split_list(options: Sequence[str]) -> list[str]:
    """The items of comma-separated lists. The comma of a repetition such as {1,2} separates nothing."""
    return [item for option in options for item in re.split(r",(?!\d*\})", option) if item]
