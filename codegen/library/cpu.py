"""A CPU as its operating system describes it."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from rowloom.schedules.targets import Target
from rowloom.schedules.targets.features import ARM_FEATURES, FEATURES
from rowloom.schedules.tiles.settings import Hardware

HEAD_BYTES = 16384  # of /proc/cpuinfo: enough for the first CPU
# Virtual machines give one name to several generations.
_NUMBERS = ("cpu family", "model", "CPU implementer", "CPU part")


@dataclass(frozen=True)
class Cpu:
    model: str
    features: tuple[str, ...]  # those that a target uses, by LLVM's names
    cache_bytes: tuple[int, int, int]  # of each level's data cache, or 0

    def runs(self, target: Target) -> bool:
        return set(target.features) <= set(self.features)

    def differences(self, other: "Cpu") -> list[str]:
        """Why `other`'s tuning does not hold here. Features do not count: each version knows of more."""
        found = [f"{other.model}, not {self.model}"] if other.model != self.model else []
        for level, (here, there) in enumerate(zip(self.cache_bytes, other.cache_bytes, strict=True), 1):
            if here != there:
                found.append(f"an L{level} cache of {there / 1024:,.0f} KiB, not {here / 1024:,.0f} KiB")
        return found

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.cache_bytes[1] or Hardware.l2_bytes, spare_adders="AMD" in self.model)


@cache
def this_cpu() -> Cpu:
    if sys.platform != "darwin":
        return linux_cpu(_read_head)
    facts = _facts(subprocess.getoutput("/usr/sbin/sysctl hw machdep.cpu"))
    features = [feature.name for feature in ARM_FEATURES if facts.get(feature.sysctl) == "1"]
    caches = {n: int(facts.get(f"hw.perflevel0.l{name}cachesize", 0)) for n, name in ((1, "1d"), (2, "2"))}
    return _cpu(facts["machdep.cpu.brand_string"], features, caches)


def linux_cpu(read: Callable[[str], str]) -> Cpu:
    """The first CPU, from a function that gives the start of a file, or "" if there is none."""
    facts = _facts(read("/proc/cpuinfo").partition("\n\n")[0])
    numbers = ", ".join(f"{key} {facts[key]}" for key in _NUMBERS if key in facts)
    # Linux lists only the features whose registers it saves.
    flags = (facts.get("flags") or facts.get("Features", "")).split()
    features = [feature.name for feature in FEATURES if feature.linux_name in flags]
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
    return Cpu(model, tuple(sorted(features)), (caches.get(1, 0), caches.get(2, 0), caches.get(3, 0)))


def _facts(text: str) -> dict[str, str]:
    return {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in text.splitlines())}


def _read_head(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(HEAD_BYTES).decode(errors="replace")
    return ""
