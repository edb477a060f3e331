"""A library's C functions, called in a child process that runs natively or under qemu."""

import ctypes
import itertools
import json
import mmap
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from rowloom.codegen.library.cpu import this_cpu
from rowloom.codegen.library.linking import zig
from rowloom.codegen.library.machine import find_platform, host_platform
from rowloom.schedules.targets import TARGETS

ARENA_BYTES = 1 << 30
ARENA_ADDRESSES = itertools.count(0x20_0000_0000, ARENA_BYTES)  # low enough for any emulator
ARM_LIBC = "/usr/aarch64-linux-gnu"
# Each traps the instructions of better targets.
EMULATED_CPUS = {"neon": "neoverse-n1", "neon-i8mm": "max", "avx2": "Haswell"}


def emulator(architecture, cpu):
    program = shutil.which(f"qemu-{architecture}")
    foreign = architecture != host_platform().architecture
    if not program or (foreign and not Path(ARM_LIBC).exists()):
        pytest.skip(f"needs qemu-{architecture} and its libc")
    return [program, "-cpu", cpu, *(["-L", ARM_LIBC] if foreign else [])]


def launcher(target):
    """What runs a target's code here, as the start of a command. Skips the test if nothing does."""
    if this_cpu().runs(TARGETS[target]):
        return []
    if target not in EMULATED_CPUS:
        pytest.skip(f"this CPU lacks {target}, and qemu does not emulate it")
    return emulator(TARGETS[target].architecture, EMULATED_CPUS[target])


def compile_program(source, target, folder, *arguments):
    """A C program for the platform of a target. `arguments` are zig's."""
    options = [
        "-target",
        find_platform(None, [TARGETS[target]]).zig_triple,
        "-OReleaseFast",
        "-fno-compiler-rt",
    ]
    zig(["build-exe", *options, "--name", source.stem, *arguments, source, "-lc"], folder)
    return folder / source.stem


class RemoteLibrary:
    """`call` takes integers, floats, and what `put`, `zeros` and `structure` return."""

    def __init__(self, folder, target, command):
        self.target, self._used = target, 0
        self.manifest = json.loads(Path(folder, "manifest.json").read_bytes())
        self._work = tempfile.TemporaryDirectory()
        work, address = Path(self._work.name), next(ARENA_ADDRESSES)
        program = compile_program(Path(__file__).with_name("remote_calls.c"), target, work)
        libc = ctypes.CDLL(None)
        libc.mmap.restype, libc.mmap.argtypes = ctypes.c_int64, [ctypes.c_int64] * 6
        with (work / "arena").open("w+b") as file:
            file.truncate(ARENA_BYTES)
            access = mmap.PROT_READ | mmap.PROT_WRITE
            assert libc.mmap(address, ARENA_BYTES, access, mmap.MAP_SHARED, file.fileno(), 0) == address
        self._arena = np.ctypeslib.as_array((ctypes.c_uint8 * ARENA_BYTES).from_address(address))
        arguments = [
            program,
            Path(folder, "librowloom.so"),
            work / "arena",
            str(address),
            str(ARENA_BYTES),
        ]
        self._child = subprocess.Popen([*command, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def zeros(self, shape, dtype=np.uint8):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        block = self._arena[self._used : self._used + size]
        self._used += size + -size % 64
        block[:] = 0
        return block.view(dtype).reshape(shape)

    def put(self, array):
        copy = self.zeros(np.shape(array), np.asarray(array).dtype)
        copy[...] = array
        return copy

    def structure(self, value):
        return self.put(np.frombuffer(bytes(value), np.uint8))

    def clear(self):
        """Forget all arrays."""
        self._used = 0

    def call(self, name, *arguments, result=ctypes.c_int32):
        floats = [a for a in arguments if isinstance(a, float)]
        integers = [
            a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments if not isinstance(a, float)
        ]
        request = struct.pack("64s4f12q", name.encode(), *(floats + [0] * 4)[:4], *(integers + [0] * 12)[:12])
        self._child.stdin.write(request)
        self._child.stdin.flush()
        answer = self._child.stdout.read(8)
        assert answer, f"{name} ended the process with status {self._child.wait()}"
        return result.from_buffer_copy(answer).value

    @property
    def alive(self):
        return self._child.poll() is None

    def close(self):
        self._child.communicate()
        self._work.cleanup()
