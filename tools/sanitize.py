"""Builds the package with a sanitizer, in a folder of its own, and runs tests on that build.

    python tools/sanitize.py address|thread|free-threaded [PYTEST ARGUMENT ...]

`address` is AddressSanitizer with UndefinedBehaviorSanitizer. `thread` is ThreadSanitizer, and so
is `free-threaded`, on a Python with no GIL. Any report fails the run.
"""

from __future__ import annotations

import argparse
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pythons

from ms_dispatch import native

ROOT = Path(__file__).resolve().parent.parent
EXECUTOR_TESTS = (
    "tests/runtime",
    "tests/plan/test_control_flow.py",
    "tests/plan/test_parallel_streams.py",
)


@dataclass(frozen=True)
class Sanitizer:
    flags: str
    libraries: tuple[str, ...]
    tests: tuple[str, ...]
    #: One of those in pythons.py, or else this one.
    python: str | None = None
    cxx_flags: str = ""
    instruments_kernels: bool = True
    options: dict[str, str] = field(default_factory=dict)


TSAN_OPTIONS = "halt_on_error=1:die_after_fork=0:allocator_may_return_null=1"
SANITIZERS = {
    "address": Sanitizer(
        "-fsanitize=address,undefined -fno-sanitize-recover=all",
        ("libasan.so", "libubsan.so"),
        (*EXECUTOR_TESTS, "tests/native", "tests/dispatch", "tests/operators", "tests/fusion"),
    ),
    "thread": Sanitizer("-fsanitize=thread", ("libtsan.so",), EXECUTOR_TESTS),
    "free-threaded": Sanitizer(
        "-fsanitize=thread",
        ("libtsan.so",),
        ("tests/runtime/test_contention.py",),
        python="3.14t",
        cxx_flags="-include tools/critical_sections.h",
        instruments_kernels=False,  # `thread` does, and they are the same on every Python
        options={
            # Of Python and NumPy, TSan would see calls such as memcpy and free, but not the locks
            # around them. The long history keeps the stacks that suppressions are matched with.
            "TSAN_OPTIONS": f"{TSAN_OPTIONS}:ignore_interceptors_accesses=1:history_size=7"
            f":suppressions='{ROOT}/tools/free_threaded.supp'"
        },
    ),
}
OPTIONS = {
    # NumPy's BLAS is not instrumented, so the hand-overs between its threads look like races.
    "OPENBLAS_NUM_THREADS": "1",
    # CPython frees little at exit, so leaks are left to the tests of long runs.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": TSAN_OPTIONS,
}


def build(sanitizer: Sanitizer, python: Path, folder: Path) -> Path:
    """Gives the folder that holds the built package. Objects are kept for the next build."""
    package, flags = folder / "lib", f"{sanitizer.flags} -O1 -g1 -fno-omit-frame-pointer"
    shutil.rmtree(package, ignore_errors=True)
    command = ["setup.py", "--quiet", "build", f"--build-base={folder}", f"--build-lib={package}"]
    settings = {"CXXFLAGS": f"{flags} {sanitizer.cxx_flags}"}
    if sanitizer.instruments_kernels:
        settings["CFLAGS"] = flags
    if "avx512" not in native.levels():
        settings["AVX512_CFLAGS"] = ""
    environment = pythons.COMPILERS | os.environ | settings
    subprocess.run([python, *command], cwd=ROOT, env=environment, check=True)
    return package


def library_path(name: str) -> str:
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def run_tests(sanitizer: Sanitizer, python: Path, package: Path, arguments: list[str]) -> int:
    # Python links neither to the sanitizer nor to the C++ library whose `throw` it intercepts.
    preloaded = " ".join(map(library_path, (*sanitizer.libraries, "libstdc++.so")))
    paths = [str(package), str(ROOT)]
    settings = OPTIONS | sanitizer.options
    settings |= {"LD_PRELOAD": preloaded, "PYTHONPATH": os.pathsep.join(paths)}
    tests = [str(ROOT / word) if word.startswith("tests") else word for word in arguments]
    # A report goes straight to stderr as the process dies, so pytest must not capture that.
    pytest = ["-m", "pytest", "-q", "--capture=sys", "-m", "not slow", "-o", "pythonpath="]
    # Instrumented, one block of this attention outlasts the time in which the test expects a stop.
    pytest += ["-k", "not (stops_inside_one_long_kernel and Attention)"]
    command = ["env", *(f"{name}={value}" for name, value in settings.items()), str(python)]
    # GCC's sanitizers cannot start where addresses are randomised over the widest range.
    unrandomised = ["setarch", platform.machine(), "--addr-no-randomize"]
    if subprocess.run([*unrandomised, "true"], capture_output=True).returncode == 0:
        command = unrandomised + command
    return subprocess.run([*command, *pytest, *tests], cwd=package).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sanitizer", choices=SANITIZERS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="instead of the usual tests")
    options = parser.parse_args()
    sanitizer = SANITIZERS[options.sanitizer]
    python = pythons.environment(sanitizer.python) if sanitizer.python else Path(sys.executable)
    package = build(sanitizer, python, ROOT / "build" / options.sanitizer)
    return run_tests(sanitizer, python, package, options.arguments or list(sanitizer.tests))


if __name__ == "__main__":
    sys.exit(main())
