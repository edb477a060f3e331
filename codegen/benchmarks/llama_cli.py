"""Time a peer's answer: llama.cpp's llama-completion or llama-speculative-simple, or ik's llama-cli."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from rowloom.codegen.benchmarks.llama_bench import PeerFailure
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.generation.sampling import Sampling

Flags = tuple[str, ...]

LOOKUPS = ("ngram-simple", "ngram-mod", "suffix")  # the values of --spec-type that need no second model
DECODED = re.compile(r"decoded +(?P<tokens>\d+) tokens in +(?P<seconds>[\d.]+) seconds")
EVALUATED = re.compile(
    r"(?<!prompt) eval time = +(?P<milliseconds>[\d.]+) ms / +(?P<tokens>\d+) (runs|tokens)"
)


class LlamaCli:
    def __init__(self, program: Path) -> None:
        found = shutil.which(program.absolute()) or shutil.which(program)
        if not found:
            raise RowloomError(f"{program}: no such program; give the path of a peer's program")
        self.program = Path(found).absolute()
        finished = self._call(["--help"])
        self._help = finished.stdout + finished.stderr
        if "--top-k" not in self._help:
            raise RowloomError(
                f"{program} does not answer prompts; give llama.cpp's llama-completion or "
                "llama-speculative-simple, or ik_llama.cpp's llama-cli"
            )

    def settings(self, draft: Path | None) -> list[Flags]:
        """Plain generation, and each way of guessing that the program has."""
        repack: Flags = ("-rtr",) if "--run-time-repack" in self._help else ()
        found: list[Flags] = [] if "speculative" in self.program.name else sorted({(), repack})
        if "--spec-type" in self._help:
            kinds = [kind for kind in LOOKUPS if re.search(rf", ?{kind}(,|$)", self._help, re.M)]
            found += [(*repack, "--spec-type", kind) for kind in kinds]
            if draft:
                kind = "draft-simple" if "draft-simple" in self._help else "draft:n_max=3"
                found.append((*repack, "--spec-type", kind, "-md", str(draft.absolute())))
        return found

    def answer(
        self,
        flags: Flags,
        model: Path,
        prompt: str,
        sampling: Sampling,
        limit: int,
        context: int,
        threads: int,
    ) -> tuple[int, float]:
        """The tokens of the answer to a raw prompt, and the seconds that they took."""
        values = {
            "-m": model.absolute(),
            "-n": limit,
            "-c": context,
            "-t": threads,
            "-s": sampling.seed,
            "--temp": sampling.temperature,
            "--top-k": sampling.top_k,
            "--top-p": sampling.top_p,
            "--min-p": sampling.min_p,
            "--repeat-penalty": sampling.repeat_penalty,
        }
        arguments = [str(part) for pair in values.items() for part in pair]
        arguments += [switch for switch in ("-no-cnv", "--single-turn") if switch in self._help]
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(prompt, file=file, flush=True)  # the peers drop a file's last line end
            finished = self._call([*arguments, *flags, "--no-escape", "-f", file.name])
        if found := DECODED.search(finished.stderr):
            return int(found["tokens"]), float(found["seconds"])
        if found := EVALUATED.search(finished.stderr):
            return int(found["tokens"]), float(found["milliseconds"]) / 1000
        raise PeerFailure(finished.stderr.strip().rpartition("\n")[2] or "it gave no timings")

    def _call(self, arguments: list[str]) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryDirectory() as folder:  # ik_llama.cpp leaves a log where it runs
            return subprocess.run(
                [self.program, *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
