"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does. An unknown `~user` stays as it is, where Path.expanduser would raise."""
    return Path(os.path.expanduser(path))
