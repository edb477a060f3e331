import os
import subprocess
import sys
import threading

import pytest

from rowloom.runtime.errors import RowloomError
from rowloom.runtime.native.cores import thread_count, usable_cores
from rowloom.runtime.native.thread_pool import ThreadPool

CPU = "sys/devices/system/cpu/cpu"
PAIRED = {f"{CPU}{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
ARM = {f"{CPU}{cpu}/cpu_capacity": size for cpu, size in enumerate([300] * 4 + [860] * 3 + [1024])}
INTEL = {"sys/devices/cpu_atom/cpus": "2-6,7"}
GROUP = {"proc/self/cgroup": "0::/outer/inner"}
OLD_GROUP = {"proc/self/cgroup": "4:cpu,cpuacct:/docker/1", "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 10}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(8), 8),
        (PAIRED, range(8), 4),
        (PAIRED, [0, 4, 5], 2),
        (ARM, range(8), 4),
        (ARM, range(3), 3),
        (INTEL, range(8), 2),
        (INTEL, [3, 4, 5], 3),
        (GROUP | {"sys/fs/cgroup/outer/inner/cpu.max": "max 100"}, range(8), 8),
        (GROUP | {"sys/fs/cgroup/outer/inner/cpu.max": "50 100"}, range(8), 1),
        (GROUP | {"sys/fs/cgroup/outer/cpu.max": "250 100", "sys/fs/cgroup/cpu.max": "600 100"}, range(8), 2),
        (OLD_GROUP | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 30}, range(8), 3),
        (OLD_GROUP | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1}, range(8), 8),
    ],
)
def test_counts_the_performance_cores_that_may_be_used(tmp_path, files, allowed, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_cores(set(allowed), tmp_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks")
def test_a_mask_of_one_cpu_gives_one_thread():
    script = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]);"
        "from rowloom.runtime.native.cores import default_threads; print(default_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"


@pytest.mark.parametrize("threads", [0, -1, 100_000])
def test_refuses_an_absurd_count(threads):
    with pytest.raises(RowloomError, match="choose 1 to"):
        thread_count(threads)


def test_threads_that_cannot_start_get_one_line_and_leave_none_behind(kernels, monkeypatch):
    before, start = set(threading.enumerate()), threading.Thread.start

    def start_two(thread):
        if len(set(threading.enumerate()) - before) == 2:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_two)
    with pytest.raises(RowloomError, match="start 5 threads; use fewer"):
        ThreadPool(kernels.library, 5)
    assert not set(threading.enumerate()) - before
