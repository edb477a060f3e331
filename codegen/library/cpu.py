"""A CPU as its operating system describes it."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from rowloom.schedules.targets import TARGETS, Target
from rowloom.schedules.tiles.settings import Hardware

HEAD_BYTES = 16384  # of /proc/cpuinfo: enough for the first CPU
# Where the operating systems' names for a feature differ from LLVM's.
_LLVM_NAMES = {"bmi1": "bmi", "abm": "lzcnt", "asimddp": "dotprod"}
# Virtual machines give one name to several generations.
_NUMBERS = ("cpu family", "model", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Cpu:
    model: str
    features: tuple[str, ...]  # those that a target uses, by LLVM's names
    cache_bytes: tuple[int, int, int]  # of each level's data cache, or 0

    def runs(self, target: Target) -> bool:
        return set(target.features) <= set(self.features)

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.cache_bytes[1] or Hardware.l2_bytes, spare_adders="AMD" in self.model)


@cache
def this_cpu() -> Cpu:
    if sys.platform != "darwin":
        return linux_cpu(_read_head)
    facts = _facts(subprocess.getoutput("/usr/sbin/sysctl hw machdep.cpu"))
    features = [key.split("FEAT_")[1].lower() for key in facts if "FEAT_" in key and facts[key] == "1"]
    caches = {n: int(facts.get(f"hw.perflevel0.l{name}cachesize", 0)) for n, name in ((1, "1d"), (2, "2"))}
    return _cpu(facts["machdep.cpu.brand_string"], features, caches)


def linux_cpu(read: Callable[[str], str]) -> Cpu:
    """The first CPU, from a function that gives the start of a file, or "" if there is none."""
    facts = _facts(read("/proc/cpuinfo").partition("\n\n")[0])
    numbers = ", ".join(f"{key} {facts[key]}" for key in _NUMBERS if key in facts)
    # Linux lists only the features whose registers it saves.
    features = (facts.get("flags") or facts.get("Features", "")).replace("_", "").split()
    caches = {}
    for index in range(4):
        kind, level, size = (
            read(f"/sys/devices/system/cpu/cpu0/cache/index{index}/{name}").strip()
            for name in ("type", "level", "size")
        )
        if kind in ("Data", "Unified") and size:
            caches[int(level)] = int(size.removesuffix("K")) << 10
    return _cpu(f"{facts.get('model name', 'CPU')} ({numbers})", features, caches)


def _cpu(model: str, features: list[str], caches: Mapping[int, int]) -> Cpu:
    used = {feature for target in TARGETS.values() for feature in target.features}
    present = used.intersection(_LLVM_NAMES.get(name, name) for name in features)
    return Cpu(model, tuple(sorted(present)), (caches.get(1, 0), caches.get(2, 0), caches.get(3, 0)))


def _facts(text: str) -> dict[str, str]:
    return {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in text.splitlines())}


def _read_head(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(HEAD_BYTES).decode(errors="replace")
    return ""
