"""How many threads this process should compute with."""

import math
import os
import subprocess
import sys
from pathlib import Path

from rowloom.runtime.errors import RowloomError

MAX_THREADS = 1024
# Arm's big and middle cores have over half the capacity of the largest; its little cores have less.
PERFORMANCE_CAPACITY = 0.5


def default_threads() -> int:
    """The physical performance cores that the affinity mask and the cgroup quota allow."""
    if sys.platform == "darwin":
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        return int(answer.stdout or os.cpu_count() or 1)
    return usable_cores(os.sched_getaffinity(0), Path("/"))


def thread_count(threads: int | None) -> int:
    """A user's choice, checked, or the default for None."""
    if threads is None:
        return default_threads()
    if not 1 <= threads <= MAX_THREADS:
        raise RowloomError(f"cannot run on {threads} threads; choose 1 to {MAX_THREADS}")
    return threads


def usable_cores(allowed: set[int], root: Path) -> int:
    """Count cores among the `allowed` CPUs, by the /sys and /proc under `root`."""
    cpus = _performance_cpus(allowed, root / "sys/devices")
    folder = root / "sys/devices/system/cpu"
    cores = {_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus}
    return max(1, math.floor(min(len(cores), _cpu_quota(root))))


def _performance_cpus(allowed: set[int], devices: Path) -> set[int]:
    cpus = allowed - _cpu_list(_read(devices / "cpu_atom/cpus")) or allowed
    capacity = {cpu: int(_read(devices / f"system/cpu/cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    threshold = PERFORMANCE_CAPACITY * max(capacity.values())
    return {cpu for cpu in cpus if capacity[cpu] >= threshold}


def _cpu_quota(root: Path) -> float:
    """The tightest quota, in CPUs, of this process's cgroups and their ancestors."""
    quota = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            match (_read(folder / "cpu.max") or version_1).split():
                case [runtime, period] if runtime.isdigit():
                    quota = min(quota, int(runtime) / int(period))
    return quota


def _cpu_list(text: str) -> set[int]:
    spans = (span.split("-") for span in text.split(",") if span)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
