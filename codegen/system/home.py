"""Where rowloom keeps its files. Neither folder is created here."""

import os
from pathlib import Path

import platformdirs

from rowloom.codegen.system.paths import user_path


def cache_dir() -> Path:
    """For what can be made again: builds and converted models."""
    return _under_home("cache") or platformdirs.user_cache_path("rowloom")


def data_dir() -> Path:
    """For what took measuring: tuning records."""
    return _under_home("data") or platformdirs.user_data_path("rowloom")


def _under_home(name: str) -> Path | None:
    home = os.environ.get("ROWLOOM_HOME")
    return Path(os.path.realpath(user_path(home) / name)) if home else None
