"""Units: the pieces that are generated, compiled and cached one by one."""

import json
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

from rowloom.codegen.library.imports import code_digest, imported_code
from rowloom.codegen.library.machine import Platform
from rowloom.codegen.library.toolchain import require_compiler, require_unchanged_source, toolchain_versions
from rowloom.codegen.library.user_formats import UserFormat, user_formats
from rowloom.codegen.system import cache
from rowloom.codegen.system.child import Child
from rowloom.codegen.system.home import cache_dir
from rowloom.codegen.system.progress import bar
from rowloom.runtime.native.cores import default_threads
from rowloom.runtime.native.version import generator_version
from rowloom.schedules.targets import TARGETS

WORKER = "rowloom.codegen.library.worker"
MOST_WORKERS = 16  # each holds a copy of LLVM
UNITS_PER_WORKER = 6  # fewer compile in less time than another worker takes to start


@dataclass(frozen=True)
class Unit:
    """The kernels that `function(target, *arguments)` returns. A format is given by its name."""

    target: str
    platform: Platform
    function: str  # within rowloom.schedules, as "module:name"
    arguments: tuple[Any, ...] = ()
    user_formats: tuple[UserFormat, ...] = field(init=False)  # among the arguments, which a worker must learn

    def __post_init__(self) -> None:
        object.__setattr__(self, "user_formats", user_formats(self.arguments))

    def symbol(self, kernel: str) -> str:
        """Spells out what the kernel is for, so that a profile reads by itself."""
        labels = [
            getattr(a, "name", a) for a in self.arguments if isinstance(a, int | str) or hasattr(a, "name")
        ]
        return "_".join(map(str, (kernel, *labels, self.target))).replace("-", "_")

    @cached_property
    def key(self) -> str:
        """Covers the code that generates this unit and no other, so that an edit recompiles few units."""
        generator_version()  # is fixed before any source is read, for `require_unchanged_source`
        lowering = TARGETS[self.target].lowering
        used = [self.function.split(":")[0], f"targets.{lowering.split(':')[0]}", "tir.lowering"]
        if any(isinstance(argument, str) for argument in self.arguments):
            used.append("formats")
        modules = [f"rowloom.schedules.{name}" for name in used]
        modules += [type(argument).__module__ for argument in self.arguments]
        code = imported_code(modules), code_digest(WORKER)
        return cache.digest(self, self.symbol(""), code, toolchain_versions())

    @property
    def stem(self) -> Path:
        """Its files in the cache are this with a suffix."""
        return cache_dir() / "units" / self.key / "unit"

    @property
    def object_file(self) -> Path:
        return self.stem.with_suffix(".o")

    @property
    def signatures(self) -> dict[str, str]:
        """The C parameters of each kernel, once it is compiled."""
        return dict(json.loads(self.stem.with_suffix(".json").read_bytes()))

    @property
    def declarations(self) -> list[dict[str, Any]]:
        """Of the executor's operators among its kernels, once it is compiled."""
        return list(json.loads(self.stem.with_suffix(".operators").read_bytes()))


class Compiler:
    """TVM in child processes: they work in parallel, and their memory is gone before a model loads."""

    def __init__(self, workers: int = MOST_WORKERS) -> None:
        require_compiler()
        self._workers: list[Child] = []
        self._pool = ThreadPoolExecutor(min(default_threads(), workers, MOST_WORKERS))
        self._local = threading.local()

    def compile(
        self, units: Iterable[Unit], listings: bool = False, advance: Callable[[float], None] = lambda _: None
    ) -> None:
        for _ in self._pool.map(self._compile_one, _missing(units, listings), repeat(listings)):
            advance(1)

    def _compile_one(self, unit: Unit, listings: bool) -> None:
        cache.ensure(
            unit.stem.parent, lambda folder: self._generate(unit, folder, listings), _needed_file(listings)
        )

    def _generate(self, unit: Unit, folder: Path, listings: bool) -> None:
        if not hasattr(self._local, "worker"):
            self._local.worker = Child(WORKER)
            self._workers.append(self._local.worker)
        try:
            self._local.worker.ask(unit, folder / unit.stem.name, listings)
        except ChildProcessError:
            del self._local.worker
            raise ChildProcessError(
                f"generating {unit.symbol(unit.function)} failed; see the lines above"
            ) from None
        require_unchanged_source()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._pool.shutdown()
        for worker in self._workers:
            worker.close()


def _needed_file(listings: bool) -> str:
    return "unit.s" if listings else "unit.o"


def _missing(units: Iterable[Unit], listings: bool) -> list[Unit]:
    return [unit for unit in dict.fromkeys(units) if not cache.use(unit.stem.parent, _needed_file(listings))]


def compile_units(units: Iterable[Unit], listings: bool = False) -> None:
    """Bring units into the cache, with their TIR, LLVM IR and assembly if `listings`."""
    if missing := _missing(units, listings):
        workers = 1 + len(missing) // UNITS_PER_WORKER
        with closing(Compiler(workers)) as compiler, bar("Generating kernels", len(missing)) as advance:
            compiler.compile(missing, listings, advance)
