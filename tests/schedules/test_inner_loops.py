"""The assembly of Arm's default kernels, which emulation cannot time."""

import runpy
from pathlib import Path

import pytest

from rowloom.schedules.targets import TARGETS

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/inner_loops.py"))
FORMATS = "BF16,F16,Q8_0,Q4_0,Q4_1,Q4_K,Q6_K"


@pytest.mark.parametrize("name", ["neon", "neon-i8mm"])
def test_no_vector_spills(name):
    loops = SCRIPT["measure"](TARGETS[name], FORMATS)
    assert len({(loop.format, loop.kernel) for loop in loops}) == 2 * len(FORMATS.split(","))
    assert [loop for loop in loops if loop.spills] == []


def test_i8mm_needs_fewer_instructions_for_many_tokens():
    plain, i8mm = (
        [
            loop.instructions / loop.multiply_adds
            for loop in SCRIPT["measure"](TARGETS[name], "BF16,Q8_0,Q4_K")
            if loop.kernel == "panel"
        ]
        for name in ("neon", "neon-i8mm")
    )
    assert max(new / old for old, new in zip(plain, i8mm, strict=True)) < 0.85


def test_spills_are_seen():
    lines = ["\tstr\tq0, [sp, #16]", "\tldp\tq1, q2, [x29, #-32]", "\tstr\tx8, [sp]", "\tldr\tq0, [x2]"]
    assert [bool(SCRIPT["VECTOR_ON_STACK"].search(line)) for line in lines] == [True, True, False, False]
