"""What differs between Linux, macOS and Windows. `csrc/runtime/system.h` is its native twin.

setup.py reads it too, so it uses the standard library alone. Every start imports it, so what is
slow to import is left to the functions that need it.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence

IS_WINDOWS = sys.platform == "win32"
#: Whether a file that is mapped, or loaded as a library, can be neither replaced nor removed.
LOCKS_MAPPED_FILES = IS_WINDOWS
#: Whether `st_ctime` is when a file last changed. On Windows it may be when it was created.
HAS_CHANGE_TIMES = not IS_WINDOWS
#: Whether C arguments on the stack lie as close as their sizes allow, and not a word apart.
PACKS_STACK_ARGUMENTS = sys.platform == "darwin" and os.uname().machine == "arm64"

#: The fields of /proc/cpuinfo that name a design. A virtual machine's model name may be generic.
_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where processes can fork at all."""
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


def end_process_group(leader: int) -> None:
    """Ends a process that was started in a new session, and those that it has started."""
    import signal
    import subprocess

    if sys.platform == "win32":
        subprocess.run(["taskkill", "/f", "/t", "/pid", str(leader)], capture_output=True)
    else:
        os.killpg(leader, signal.SIGTERM)


def cpu_model() -> str:
    """The system's name for the processor, or failing that its architecture."""
    import platform
    import subprocess

    try:
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        with open("/proc/cpuinfo", errors="replace") as file:
            pairs = [[part.strip() for part in line.split(":", 1)] for line in file if ":" in line]
    except (OSError, subprocess.SubprocessError):
        return platform.processor() or platform.machine()
    named = dict.fromkeys(f"{key} {value}" for key, value in pairs if key in _CPU_FIELDS)
    return ", ".join(named).replace("model name ", "") or platform.machine()


def compiler(variable: str, usual: str | None) -> list[str]:
    """The command in `variable`, which is CC or CXX, or else the usual one.

    Windows comes with no compiler. There the usual one is the ziglang package's Clang.
    """
    import importlib.util
    import shlex

    asked = os.environ.get(variable, "").strip()
    if not IS_WINDOWS:
        return shlex.split(asked or usual or "")
    if asked:
        return shlex.split(asked.replace("\\", "\\\\"))
    package = importlib.util.find_spec("ziglang")
    folder = os.path.dirname(package.origin) if package and package.origin else ""
    zig = os.path.join(folder, "zig.exe")
    return [zig, "cc" if variable == "CC" else "c++"]


def compiler_command(program: Sequence[str], flags: Iterable[str]) -> list[str]:
    """`program` with `flags`, which are spelled as for GCC on Linux."""
    if any(os.path.basename(word).lower() in ("zig", "zig.exe", "ziglang") for word in program):
        # Without a target, zig would use every instruction of the machine that it runs on.
        target = ["-target", "x86_64-windows-gnu"] if IS_WINDOWS else []
        spelled = (flag.replace("-march=x86-64-", "-march=x86_64_") for flag in flags)
        # It always links its libraries in, and takes -static to ask for an archive.
        return [*program, *target, "-g0", *(flag for flag in spelled if flag != "-static")]
    if IS_WINDOWS and not _is_clang(tuple(program)):
        # On Windows, GCC spills AVX registers to a stack that it has not aligned for them.
        return [*program, "-Wa,-muse-unaligned-vector-move", *flags]
    return [*program, *flags]


@functools.cache
def _is_clang(program: tuple[str, ...]) -> bool:
    """Its name does not tell: some distributions call it gcc."""
    import subprocess

    try:
        asked = subprocess.run(
            [*program, "--version"], capture_output=True, stdin=subprocess.DEVNULL
        )
    except OSError:
        return False
    return b"clang" in asked.stdout + asked.stderr
