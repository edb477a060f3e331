"""The error that users see."""


class RowloomError(ValueError):
    """Input that rowloom cannot use. The message is one line: the cause, then the way out."""
