"""Drive the llama-bench of llama.cpp or ik_llama.cpp, or OpenVINO GenAI behind the same flags."""

import itertools
import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rowloom.codegen.benchmarks.results import Setting, SpeedTest
from rowloom.runtime.errors import RowloomError

# Each may be faster on or off, so a peer that has one is tried both ways.
SWITCHES = ("-rtr", "-fa", "--repack", "--sdpa")
PEERS = "the path of a llama-bench, or of a Python that has openvino-genai"
OPENVINO_BENCH = Path(__file__).with_name("openvino_bench.py")


class PeerFailure(RowloomError):
    """A peer gave no timings, most often because it cannot read the file."""


class LlamaBench:
    def __init__(self, program: Path) -> None:
        found = shutil.which(program.absolute()) or shutil.which(program)
        if not found:
            raise RowloomError(f"{program}: no such program; give {PEERS}")
        self.program = Path(found)
        self.version = ""  # known after the first run
        self._command = [self.program]
        self._help = self._call(["--help"]).stdout
        if "PYTHONPATH" in self._help:
            self._command.append(OPENVINO_BENCH)
            self._help = self._call(["--help"]).stdout
        if "--n-gen" not in self._help:
            raise RowloomError(f"{program} does not answer as a peer; give {PEERS}")

    def settings(self, files: Sequence[Path]) -> list[Setting]:
        ways = []
        for name in SWITCHES:
            if default := re.search(rf"^\s*{name}[, ].*\(default: ([01])\)", self._help, re.M):
                ways.append(((), (name, "1" if default[1] == "0" else "0")))
        choices = itertools.product(*ways)
        return [Setting(self.program, file, sum(flags, ())) for flags in choices for file in files]

    def measure(self, setting: Setting, tests: Sequence[SpeedTest], threads: int) -> dict[SpeedTest, float]:
        """Tokens per second for those of the tests, all of one depth, that the peer can express."""
        test_flags = self._test_arguments(tests)
        if not test_flags:
            return {}
        if "," in str(setting.model):
            raise PeerFailure("llama-bench splits a path at its commas; rename the file")
        # The first of two repetitions is a warm-up, as full as ours.
        common = ["-m", str(setting.model), "-t", str(threads), "-ngl", "0", "-r", "2", "-o", "json"]
        finished = self._call([*common, *setting.flags, *test_flags])
        start = re.search(r"\[\s*\{", finished.stdout)
        try:
            rows = json.JSONDecoder().raw_decode(finished.stdout, start.start() if start else 0)[0]
            self.version = rows[0]["build_commit"]
            speeds = {
                (0 if row["n_gen"] else row["n_prompt"], row["n_gen"]): row["samples_ts"] for row in rows
            }
            return {work: float(speeds[work[:2]][-1]) for work in tests if work[:2] in speeds}
        except (ValueError, LookupError, TypeError):
            last_words = finished.stderr.strip().rpartition("\n")[2]
            raise PeerFailure(last_words or f"it ended with status {finished.returncode}") from None

    def _test_arguments(self, tests: Sequence[SpeedTest]) -> list[str]:
        depth = tests[0].depth
        prompts = [str(work.prompt) for work in tests if work.prompt]
        lengths = [str(work.generated) for work in tests if work.generated]
        counts = ["-p", ",".join(prompts) or "0", "-n", ",".join(lengths) or "0"]
        if not depth:
            return counts
        if "--n-depth" in self._help:
            return [*counts, "-d", str(depth)]
        if lengths and "-gp" in self._help:  # the others time only generation at a depth
            return ["-p", "0", "-n", "0", *(part for n in lengths for part in ("-gp", f"{depth},{n}"))]
        return []

    def _call(self, arguments: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self._command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
