"""Tells one kind of CPU from another."""

from __future__ import annotations

import contextlib
import functools
import platform
import subprocess
import sys

from ms_dispatch.native.tables import cpu_features

#: The fields of /proc/cpuinfo that name a design. A virtual machine's model name may be generic.
_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


@functools.cache
def cpu_name() -> str:
    """The processor's model, and those of its features that kernels may use."""
    return f"{_model() or platform.machine()} [{' '.join(sorted(cpu_features()))}]"


def _model() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        with open("/proc/cpuinfo", errors="replace") as file:
            pairs = [[part.strip() for part in line.split(":", 1)] for line in file if ":" in line]
        named = dict.fromkeys(f"{key} {value}" for key, value in pairs if key in _FIELDS)
        return ", ".join(named).replace("model name ", "")
    return platform.processor()
