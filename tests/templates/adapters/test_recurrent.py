"""The delta rule and the convolution under llama.cpp."""

import sys
from pathlib import Path

from hosted import cpu_library, run

HERE = Path(__file__).parent


def test_results_states_and_snapshots(adapter):
    command = [sys.executable, HERE / "ggml_recurrent.py", cpu_library()]
    assert run(command, LD_PRELOAD=adapter, PYTHONPATH=HERE.parents[1]) == ""
