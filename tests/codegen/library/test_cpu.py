import subprocess

from remote_library import compile_program
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.glue import TEMPLATES
from rowloom.codegen.library.machine import find_targets
from rowloom.schedules.targets import TARGETS
from rowloom.schedules.targets.features import FEATURES

NAMES = [feature.name for feature in FEATURES]


def test_every_feature_of_a_target_can_be_detected():
    assert {feature for target in TARGETS.values() for feature in target.features} <= set(NAMES)


def test_the_library_and_the_operating_system_agree(tmp_path):
    (tmp_path / "features.c").write_text(
        TEMPLATES.get_template("dispatch/cpu.h.j2").render().replace("#pragma once", "#include <stdio.h>")
        + "int main(int n, char **names) { while (--n) if (cpu_has(names[n])) puts(names[n]); }"
    )
    program = compile_program(tmp_path / "features.c", find_targets("native")[0].name, tmp_path)
    assert sorted(subprocess.check_output([program, *NAMES], text=True).split()) == list(this_cpu().features)
