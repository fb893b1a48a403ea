"""How many threads a process may keep busy."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Iterator

#: kMostThreads in csrc/runtime/worker.h.
MAX_THREADS = 256


def default_threads() -> int:
    """The CPUs in the affinity mask, or fewer where a cgroup's quota allows fewer."""
    has_mask = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    return max(1, int(min(cpus, _own_quota(), MAX_THREADS)))


@functools.cache
def _own_quota() -> float:
    return cpu_quota(_read("/proc/self/cgroup"), "/sys/fs/cgroup", _read("/proc/self/mountinfo"))


def cpu_quota(memberships: str, root: str, mountinfo: str = "") -> float:
    """The tightest quota, in CPUs, of the listed cgroups and their ancestors; infinity for none.

    A hierarchy is sought where `mountinfo` has it, and else in its usual folders under `root`.
    """
    quota = math.inf
    for line in memberships.splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # The kernel lists `cpuacct,cpu` on systems whose folder is `cpu,cpuacct`.
        usual = (controllers, "cpu", "cpu,cpuacct") if controllers else ("", "unified")
        mounts = list(_mounts(mountinfo, is_version_1=bool(controllers)))
        for top, folder in mounts or [("/", os.path.join(root, name)) for name in usual]:
            names = _path_below(top, group)
            for depth in range(len(names) + 1):
                quota = min(quota, _folder_quota(os.path.join(folder, *names[:depth])))
    return quota


def _mounts(mountinfo: str, is_version_1: bool) -> Iterator[tuple[str, str]]:
    """For each mount of the hierarchy that limits CPU time: the cgroup at its top, and where."""
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if (kind == "cgroup" and "cpu" in options) if is_version_1 else kind == "cgroup2":
            top, folder = mount.split(" ")[3:5]
            yield _unescaped(top), _unescaped(folder)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _path_below(top: str, group: str) -> list[str]:
    """The folders from one cgroup down to another; none where a namespace hides the way."""
    above, names = ([name for name in path.split("/") if name] for path in (top, group))
    below = names[len(above) :]
    return below if names[: len(above)] == above and ".." not in below else []


def _folder_quota(folder: str) -> float:
    version_1 = (f"{folder}/cpu.cfs_quota_us", f"{folder}/cpu.cfs_period_us")
    words = (_read(f"{folder}/cpu.max") or " ".join(map(_read, version_1))).split()
    if len(words) != 2 or not all(word.isdigit() and int(word) for word in words):
        return math.inf
    return int(words[0]) / int(words[1])


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""
