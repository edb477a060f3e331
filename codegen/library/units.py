"""Units: the pieces that are generated, compiled and cached one by one."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib import metadata, resources
from itertools import repeat
from pathlib import Path
from typing import Any

import xxhash

from rowloom.codegen.library.machine import Platform
from rowloom.codegen.system.child import Child
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.progress import bar
from rowloom.runtime.native.cores import default_threads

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
def compilers() -> list[str]:
    """Their versions."""
    return [metadata.version(name) for name in ("apache-tvm", "ziglang")]


@cache
def source_digest(package: str) -> str:
    folder = Path(str(resources.files(f"rowloom.{package}")))
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".j2"))
    return digest(*((str(path.relative_to(folder)), path.read_bytes()) for path in files))


@cache
def _generator_digest(module: str) -> str:
    """Covers the formats, the targets, and whatever else of `rowloom.schedules` the module imports."""
    root = Path(str(resources.files("rowloom.schedules")))
    sources: dict[str, str] = {}
    wanted = {module, "tir.lowering", "tir.vectors"}
    while name := min(wanted - sources.keys(), default=None):
        path = root / f"{name.replace('.', '/')}.py"
        sources[name] = text = path.read_text(encoding="utf-8") if path.exists() else ""
        for package, names in re.findall(r"from rowloom\.schedules([\w.]*) import (\([^)]*|.*)", text):
            wanted |= {f"{package}.{item}".strip(".") for item in ("", *re.findall(r"\w+", names))} - {""}
    texts = sorted(item for item in sources.items() if item[1])
    return digest(texts, compilers(), source_digest("schedules.formats"), source_digest("schedules.targets"))


class Compiler:
    """TVM in child processes: they work in parallel, and their memory is gone before a model loads."""

    def __init__(self) -> None:
        self._workers: list[Child] = []
        self._pool = ThreadPoolExecutor(min(default_threads(), MOST_WORKERS))
        self._local = threading.local()

    def compile(
        self, units: Iterable[Unit], listings: bool = False, advance: Callable[[float], None] = lambda _: None
    ) -> None:
        for _ in self._pool.map(self._compile_one, _missing(units, listings), repeat(listings)):
            advance(1)

    def _compile_one(self, unit: Unit, listings: bool) -> None:
        if not hasattr(self._local, "worker"):
            self._local.worker = Child("rowloom.codegen.library.worker")
            self._workers.append(self._local.worker)
        try:
            self._local.worker.ask(unit, unit.stem, listings)
        except ChildProcessError:
            del self._local.worker
            raise ChildProcessError(
                f"generating {unit.symbol(unit.function)} failed; see the lines above"
            ) from None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._pool.shutdown()
        for worker in self._workers:
            worker.close()


def _missing(units: Iterable[Unit], listings: bool) -> list[Unit]:
    last = ".s" if listings else ".json"
    return [unit for unit in dict.fromkeys(units) if not unit.stem.with_suffix(last).exists()]


def compile_units(units: Iterable[Unit], listings: bool = False) -> None:
    """Bring units into the cache, with their TIR, LLVM IR and assembly if `listings`."""
    if missing := _missing(units, listings):
        with closing(Compiler()) as compiler, bar("Generating kernels", len(missing)) as advance:
            compiler.compile(missing, listings, advance)
