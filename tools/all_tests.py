"""Runs every step of `make test-all`, as many at a time as there are cores.

    python tools/all_tests.py [STEP ...]

A step that fails stops no other. Each one's output goes to build/logs.
"""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LOGS = ROOT / "build" / "logs"
THREADED_KERNELS = "tests/operators/conv/test_conv.py tests/operators/linalg/test_matmul.py"
#: The longest come first, so that no core idles for long at the end. What shares a build folder
#: is one step.
STEPS = {
    "systems": ["tools/other_systems.py windows", "tools/other_systems.py macos"],
    "slow": ["-m pytest -q -m slow --ignore=tests/test_packaging.py"],
    "suite": ["-m pytest -q -m 'not slow'"],
    "3.14t": ["tools/pythons.py 3.14t", "tools/sanitize.py free-threaded"],
    "3.14": ["tools/pythons.py 3.14"],
    "address": ["tools/sanitize.py address"],
    "3.12-oldest": ["tools/pythons.py 3.12-oldest"],
    "packaging": ["-m pytest -q tests/test_packaging.py"],
    "thread": ["tools/sanitize.py thread", f"tools/sanitize.py thread {THREADED_KERNELS}"],
    "3.13": ["tools/pythons.py 3.13"],
    "avx512": ["-m pytest -q -m 'not slow' tests/operators"],
    "aarch64": ["-m pytest -q -m 'not slow' tests/operators"],
}
#: The steps share the cores out among themselves, so each runs its tests in one process.
SETTINGS = {"PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}
SETTINGS_OF_STEP = {"avx512": {"MSD_TEST_AVX512": "1"}, "aarch64": {"MSD_TEST_AARCH64": "1"}}
LINES_OF_A_FAILURE = 30


def log_of(step: str) -> Path:
    return LOGS / f"{step}.log"


def passes(step: str) -> bool:
    environment = os.environ | SETTINGS | SETTINGS_OF_STEP.get(step, {})
    start, cpu_seconds, has_passed = time.monotonic(), 0.0, True
    with log_of(step).open("w") as log:
        for arguments in STEPS[step]:
            command = [sys.executable, *shlex.split(arguments)]
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
                _, status, usage = os.wait4(process.pid, 0)
            cpu_seconds += usage.ru_utime + usage.ru_stime
            has_passed &= status == 0
    times = f"{time.monotonic() - start:4.0f} s, {cpu_seconds:4.0f} s of CPU"
    print(f"{step:12} {'passed' if has_passed else 'FAILED'} in {times}", flush=True)
    return has_passed


def main(steps: list[str]) -> None:
    if not set(steps) <= STEPS.keys():
        sys.exit(f"{__doc__}\nThe steps are {', '.join(STEPS)}.")
    LOGS.mkdir(parents=True, exist_ok=True)
    print(f"Running {', '.join(steps)}; the output is in {LOGS}", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = dict(zip(steps, pool.map(passes, steps), strict=True))
    if failed := [step for step in steps if not results[step]]:
        for step in failed:
            lines = log_of(step).read_text(errors="replace").splitlines()
            print(f"\nThe end of {log_of(step)}:", *lines[-LINES_OF_A_FAILURE:], sep="\n")
        sys.exit(f"\nFailed. To repeat only that: make test-all STEPS='{' '.join(failed)}'")


if __name__ == "__main__":
    main(sys.argv[1:] or list(STEPS))
