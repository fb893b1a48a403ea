"""How many threads a process may keep busy."""

from __future__ import annotations

import functools
import math
import os

#: kMostThreads in csrc/runtime/worker.h.
MOST_THREADS = 256


def default_threads() -> int:
    """The CPUs in the affinity mask, or fewer where a cgroup's quota allows fewer."""
    has_mask = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return max(1, int(min(cpus, _own_quota(), MOST_THREADS)))


@functools.cache
def _own_quota() -> float:
    return cpu_quota(_read("/proc/self/cgroup"), "/sys/fs/cgroup")


def cpu_quota(memberships: str, root: str) -> float:
    """The tightest quota, in CPUs, of the listed cgroups and their ancestors; infinity for none."""
    quota = math.inf
    for line in memberships.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = [name for name in group.split("/") if name not in ("", "..")]
        for depth in range(len(names) + 1):
            quota = min(quota, _folder_quota(os.path.join(root, controllers, *names[:depth])))
    return quota


def _folder_quota(folder: str) -> float:
    version_1 = (f"{folder}/cpu.cfs_quota_us", f"{folder}/cpu.cfs_period_us")
    words = (_read(f"{folder}/cpu.max") or " ".join(map(_read, version_1))).split()
    if len(words) != 2 or not all(word.isdigit() and int(word) for word in words):
        return math.inf
    return int(words[0]) / int(words[1])


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
