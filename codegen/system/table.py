"""Tables on stdout."""

from collections.abc import Sequence

from rowloom.runtime.errors import printable


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its heading."""
    rows = [list(map(printable, row)) for row in rows]  # cells may quote a file
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
