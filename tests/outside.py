"""Find what the project does not ship, or skip the test."""

import os
from pathlib import Path

import pytest


def outside(variable, name):
    """The file `name` in the folder that an environment variable names."""
    path = Path(os.environ.get(variable, "absent")) / name
    if not path.exists():
        pytest.skip(f"needs {name} in ${variable}")
    return path
