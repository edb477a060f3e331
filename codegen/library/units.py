"""Units: the pieces that are generated, compiled and cached one by one."""

import json
import os
import pickle
import queue
import re
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import xxhash

from rowloom.codegen.home import cache_dir
from rowloom.codegen.library.machine import Platform
from rowloom.codegen.progress import bar
from rowloom.runtime.threads import default_threads

MOST_WORKERS = 16  # each holds a copy of LLVM


@dataclass(frozen=True)
class Unit:
    """The kernels that `function(target, *arguments)` returns. A format is given by its name."""

    target: str
    platform: Platform
    function: str  # within rowloom.schedules, as "module:name"
    arguments: tuple[Any, ...] = ()

    def symbol(self, kernel: str) -> str:
        """Spells out what the kernel is for, so that a profile reads by itself."""
        labels = [
            getattr(a, "name", a) for a in self.arguments if isinstance(a, int | str) or hasattr(a, "name")
        ]
        return "_".join(map(str, (kernel, *labels, self.target))).replace("-", "_")

    @property
    def stem(self) -> Path:
        """Its files in the cache are this with a suffix."""
        return cache_dir() / "units" / digest(_generator_digest(self.function.split(":")[0]), self)

    @property
    def signatures(self) -> dict[str, str]:
        """The C parameters of each kernel, once it is compiled."""
        return dict(json.loads(self.stem.with_suffix(".json").read_bytes()))


def digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


@cache
def source_digest(package: str) -> str:
    folder = Path(str(resources.files(f"rowloom.{package}")))
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".j2"))
    return digest(*((str(path.relative_to(folder)), path.read_bytes()) for path in files))


@cache
def _generator_digest(module: str) -> str:
    """Covers the formats, the targets, and every other module of `rowloom.schedules` that `module` imports."""
    root = Path(str(resources.files("rowloom.schedules")))
    sources: dict[str, str] = {}
    wanted = {module, "lowering", "vectors"}
    while name := min(wanted - sources.keys(), default=None):
        path = root / f"{name.replace('.', '/')}.py"
        sources[name] = text = path.read_text(encoding="utf-8") if path.exists() else ""
        for package, names in re.findall(r"from rowloom\.schedules([\w.]*) import (\([^)]*|.*)", text):
            wanted |= {f"{package}.{item}".strip(".") for item in ("", *re.findall(r"\w+", names))} - {""}
    texts = sorted(item for item in sources.items() if item[1])
    return digest(texts, source_digest("schedules.formats"), source_digest("schedules.targets"))


def compile_units(units: Iterable[Unit], listings: bool = False) -> None:
    """Bring units into the cache, with their TIR, LLVM IR and assembly if `listings`.

    TVM runs in child processes: they work in parallel, and their memory is gone before a model loads.
    """
    last = ".s" if listings else ".json"
    missing = [unit for unit in dict.fromkeys(units) if not unit.stem.with_suffix(last).exists()]
    if not missing:
        return
    count = min(default_threads(), MOST_WORKERS, len(missing))
    command = [sys.executable, "-P", "-m", "rowloom.codegen.library.worker"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen(command, env=environment, process_group=0, **pipes) for _ in range(count)]
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def compile_one(unit: Unit) -> None:
        worker = idle.get()
        try:
            pickle.dump((unit, unit.stem, listings), worker.stdin)
            worker.stdin.flush()
            if not worker.stdout.readline():
                raise ChildProcessError(
                    f"generating {unit.symbol(unit.function)} failed; see the lines above"
                )
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    try:
        with bar("Generating kernels", len(missing)) as advance:
            for _ in pool.map(compile_one, missing):
                advance(1)
    finally:
        for worker in workers:
            worker.kill()
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.communicate()
