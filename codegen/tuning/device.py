"""The machine that candidates are linked for and run on: this one, or the one behind an RPC server."""

import itertools
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rowloom.codegen.library.contents import Contents
from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.glue import render, render_glue
from rowloom.codegen.library.linking import compile_c, link
from rowloom.codegen.library.machine import PLATFORMS, Platform, host_platform
from rowloom.codegen.library.records.record import Record, encode
from rowloom.codegen.library.units import Compiler
from rowloom.codegen.system.child import Child
from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import MAX_THREADS, default_threads
from rowloom.schedules.targets import Target

CALL_SECONDS = 20  # for a candidate to return
ANSWER_SECONDS = 60  # for an answer, which may take uploads
PATIENT_SECONDS = 1200  # for one that takes a build, or loading a model
EXPORTS = ("__tvm_ffi_*",)


class Device:
    def __init__(self, address: str | None, work: Path) -> None:
        if address is not None and not re.fullmatch(r".+:\d{1,5}", address):
            raise RowloomError(f"{address!r} is no address; give --rpc as HOST:PORT")
        self.address, self._work, self._numbers = address, work, itertools.count()
        self._child: Child | None = None
        self._compiler = Compiler()
        self.cpu, self.threads, self.platform = this_cpu(), default_threads(), host_platform()
        if address:
            try:
                self._identify_server()
            finally:
                self._stop_runner()

    def _identify_server(self) -> None:
        try:
            for platform in (each for each in PLATFORMS.values() if each.name.startswith("linux")):
                folder = self._new_folder()
                probe = self._link(platform, folder, [folder / "probe.c"], [])
                if self.ask("loads", probe):
                    self.platform, (self.cpu, self.threads) = platform, self.ask("describe", probe)
                    return
        except ChildProcessError:
            raise RowloomError(
                f"no RPC server answers at {self.address}; "
                "start `python -m tvm.exec.rpc_server --host 127.0.0.1` there, and a tunnel to it"
            ) from None
        raise RowloomError(
            f"{self.address} is no Linux on x86-64 or arm64; run `codegen tune` on that machine"
        )

    def ask(self, method: str, *arguments: object, patient: bool = False) -> Any:
        """Call a method of `Runner`. After a ChildProcessError, the next call starts a new one."""
        if not self._child:
            settings = self.address or "", str(max(self.cpu.cache_bytes))
            self._child = Child("rowloom.codegen.tuning.runner", *settings, silent=True)
        try:
            return self._child.ask(method, *arguments, timeout=PATIENT_SECONDS if patient else ANSWER_SECONDS)
        except ChildProcessError:
            self._stop_runner()
            raise

    def build(self, target: Target, formats: Sequence[str], records: Sequence[Record]) -> Path:
        """The folder of an ordinary build with these records."""
        path = self._work / "records.json"
        path.write_bytes(encode(records))
        return Path(self.ask("build", target.name, formats, path, patient=True))

    def link_all(self, candidates: Sequence[Contents]) -> list[Path]:
        """Each one's library, with the packed functions that time it."""
        self._compiler.compile([unit for contents in candidates for unit in contents.units])

        def link_one(contents: Contents) -> Path:
            folder = self._new_folder()
            kernels = [unit.object_file for unit in dict.fromkeys(contents.units)]
            return self._link(
                self.platform, folder, [*render_glue([contents], folder), folder / "trial.c"], kernels
            )

        with ThreadPoolExecutor(default_threads()) as pool:
            return list(pool.map(link_one, candidates))

    def _new_folder(self) -> Path:
        folder = self._work / str(next(self._numbers))
        folder.mkdir()
        render(["tuning"], folder, max_threads=MAX_THREADS, call_seconds=CALL_SECONDS)
        return folder

    def _link(self, platform: Platform, folder: Path, sources: list[Path], kernels: list[Path]) -> Path:
        from tvm_ffi.libinfo import find_dlpack_include_path, find_include_path

        objects = compile_c(platform, sources, [find_include_path(), find_dlpack_include_path()])
        return link(platform, [*objects, *kernels], "trial", folder, EXPORTS)

    def _stop_runner(self) -> None:
        if self._child:
            self._child.close(grace=2)  # a call that is cut off would end an RPC server
        self._child = None

    def close(self) -> None:
        self._stop_runner()
        self._compiler.close()
