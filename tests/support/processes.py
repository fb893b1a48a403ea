"""Checks that need a process of their own: signals, forks, limits and memory."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.needs import ROOT

#: Sanitizers reserve terabytes of addresses, and hold on to freed memory.
without_sanitizers = pytest.mark.skipif(
    "san" in os.environ.get("LD_PRELOAD", ""), reason="a sanitizer changes how memory is used"
)
needs_posix = pytest.mark.skipif(
    os.name != "posix", reason="Windows has no forks, file modes, resource limits or shell scripts"
)
#: A value for CC. Windows has no `false`.
FAILING_COMPILER = f'"{sys.executable}" -c "raise SystemExit(1)"'


def run_script(source, timeout=120):
    """Runs Python code that can import `tests.support`, and returns what it prints."""
    code = f"import sys; sys.path.append({str(ROOT)!r})\n{textwrap.dedent(source)}"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
