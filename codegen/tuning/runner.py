"""A child process that runs candidates, by itself or on the RPC server that it is given."""

import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from rowloom.codegen.library.builder import build
from rowloom.codegen.library.cpu import HEAD_BYTES, Cpu, linux_cpu
from rowloom.codegen.system.child import serve
from rowloom.codegen.tuning.jobs import AttentionJob, Job, MatmulJob, Matrix
from rowloom.codegen.tuning.steps import StepTimer
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.gguf.tensor_types import tensor_type
from rowloom.runtime.memory import CACHE_LINE

SAMPLE_SECONDS = 0.006
MOST_LAYERS = 32


class Runner:
    def __init__(self, address: str, cache_bytes: int) -> None:
        host, _, port = address.rpartition(":")
        self.session = rpc.connect(host.strip("[]"), int(port)) if address else rpc.LocalSession()
        self.load, self.step_seconds = cache(self._load), StepTimer().seconds
        self.inputs, self.matrices = lru_cache(64)(self._inputs), lru_cache(6)(self._matrices)
        self.workspace, self.turn = self._empty(1), 0
        self.cold_bytes = min(max(8 * cache_bytes, 64 << 20), 1 << 29)
        self.repeats: dict[Job, int] = {}
        self.warm: set[tuple[Path, Job]] = set()

    def loads(self, library: Path) -> bool:
        try:
            return bool(self.load(library))
        except RuntimeError:
            return False

    def describe(self, probe: Path) -> tuple[Cpu, int]:
        """The machine's CPU, and how many it has."""

        def read(path: str) -> str:
            name, text = self._tensor(np.frombuffer(path.encode() + b"\0", np.uint8)), self._empty(HEAD_BYTES)
            count = int(self.load(probe)["read_head"](name, text))
            return bytes(text.numpy()[:count]).decode(errors="replace")

        if not read("/proc/cpuinfo"):
            raise RowloomError("the RPC server's machine has no /proc/cpuinfo; run `codegen tune` on it")
        online = read("/sys/devices/system/cpu/online").replace(",", "-").split("-")[-1]
        return linux_cpu(read), int(online or 0) + 1

    def seconds(self, library: Path, job: Job) -> float:
        """For one run of the job, from as many as make a sample."""
        if job not in self.repeats:
            wanted = 1 + int(SAMPLE_SECONDS / min(self._run(library, job, 1) for _ in range(2)))
            self.repeats[job] = min(wanted, MOST_LAYERS) if isinstance(job, AttentionJob) else wanted
        if (library, job) not in self.warm:  # a first run pays for mapping the code
            self.warm.add((library, job))
            self._run(library, job, 1)
        return self._run(library, job, self.repeats[job])

    def is_right(self, library: Path, job: Job) -> bool:
        self.load(library)
        y = self.inputs(job)[0].copyfrom(np.full(4 * job.tokens * job.outputs, 0xFF, np.uint8))
        self._run(library, job, 1)
        result = y.numpy().view(np.float32).reshape(job.tokens, -1)
        return bool(np.isfinite(result).all()) and job.error(result) < job.tolerance

    def build(self, target: str, formats: list[str], records: Path) -> Path:
        """Here, its progress does not disturb the tuner's."""
        return build(target, formats, tuning=records)

    def _run(self, library: Path, job: Job, repeats: int) -> float:
        module = self.load(library)
        if isinstance(job, MatmulJob):
            matrix, (copies, stride) = job.matrix, self.matrices(job.matrix)
            sizes = [
                copies,
                tensor_type(matrix.format).id,
                matrix.rows,
                matrix.cols,
                job.tokens,
                stride,
                self.turn,
            ]
            function, self.turn = module["multiply"], self.turn + repeats
        else:
            sizes = [job.heads.queries, job.heads.keys, job.heads.size, job.depth, job.tokens]
            function = module["attend_layers"]
        while (seconds := function(self.workspace, job.threads, repeats, *self.inputs(job), *sizes)) < 0:
            self.workspace = self._filled(int(-seconds * 1.5), np.zeros(1 << 16, np.uint8))
        return float(seconds)

    def _load(self, library: Path) -> Any:
        name = f"{library.parent.name}-{library.name}"
        self.session.upload(str(library), name)
        self._filler = self.session.load_module(name)
        return self._filler

    def _inputs(self, job: Job) -> list[Any]:
        """Room for the result, then the job's inputs."""
        return [
            self._filled(4 * job.tokens * job.outputs, np.zeros(1 << 12, np.uint8)),
            *(self._filled(x.nbytes, x) for x in job.inputs()),
        ]

    def _matrices(self, matrix: Matrix) -> tuple[Any, int]:
        """More copies than the caches hold, and the bytes from one to the next."""
        data = matrix.data()
        data = np.pad(data, (0, -data.size % CACHE_LINE))
        return self._filled((self.cold_bytes * matrix.cold // data.size + 1) * data.size, data), data.size

    def _filled(self, size: int, pattern: np.ndarray) -> Any:
        memory = self._empty(size)
        self._filler["fill"](memory, self._tensor(pattern))
        return memory

    def _empty(self, size: int) -> Any:
        return tvm.runtime.empty((size,), "uint8", self.session.cpu())

    def _tensor(self, array: np.ndarray) -> Any:
        return self._empty(array.nbytes).copyfrom(array.ravel().view(np.uint8))


if __name__ == "__main__":
    runner = Runner(sys.argv[1], int(sys.argv[2]))
    serve(lambda method, *arguments: getattr(runner, method)(*arguments))
