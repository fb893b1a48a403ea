"""Runs the system's C compiler, unless the cache of compiled kernels has its result."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ms_dispatch import native, system
from ms_dispatch.errors import KernelError
from ms_dispatch.native import compiled
from ms_dispatch.native.plugins import PluginKernel
from ms_dispatch.program import KernelRef, Provider

_FLAGS = (
    *("-std=c11", "-O3", "-shared", "-fPIC", "-fopenmp-simd"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
_FLAGS_OF_LEVEL = {"avx2": ("-march=x86-64-v3",), "avx512": ("-march=x86-64-v4",)}
_LONGEST_WAIT_SECONDS = 600


class NoCompiler(KernelError):
    """The system has no C compiler."""


class Compilation:
    """A plugin written in C, built for one ISA level. `key` is its entry in the cache."""

    def __init__(self, source: str, level: str) -> None:
        self._source = source
        self._process: subprocess.Popen[str] | None = None
        self._command = system.compiler_command(
            find_compiler(), [*_FLAGS, *_FLAGS_OF_LEVEL.get(level, ())]
        )
        program = os.stat(self._command[0])
        machine = (sys.platform, platform.machine(), program.st_size, program.st_mtime_ns)
        identity = repr((source, self._command, level, machine)).encode()
        self.key = hashlib.sha256(identity + _digest_of_headers()).hexdigest()

    @property
    def is_cached(self) -> bool:
        return compiled.read_entry(self.key) is not None

    def kernels(self) -> tuple[PluginKernel, ...]:
        if not self.is_cached:
            compiled.write_entry(self.key, self._compile())
        return compiled.load_entry(self.key)

    def stop(self) -> None:
        """Ends the compiler, if it is running. Any thread may call this."""
        if (process := self._process) is not None and process.returncode is None:
            with contextlib.suppress(OSError):
                system.end_process_group(process.pid)

    def _compile(self) -> bytes:
        root = native.csrc_folder()
        files = [f"-I{root}", f"-I{root / 'include'}", "fused.c", "-o", "fused.so", "-lm"]
        with tempfile.TemporaryDirectory(dir=compiled.cache_folder()) as folder:
            Path(folder, "fused.c").write_text(self._source, encoding="utf-8")
            with subprocess.Popen(
                [*self._command, *files],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            ) as process:
                self._process = process
                try:
                    messages, _ = process.communicate(timeout=_LONGEST_WAIT_SECONDS)
                finally:
                    self.stop()
            if process.returncode != 0:
                name = self._command[0]
                raise KernelError(f"{name} ended with {process.returncode}: {messages[-500:]}")
            return Path(folder, "fused.so").read_bytes()


def load(source: str, level: str) -> list[KernelRef]:
    """The kernels of such a plugin."""
    compilation = Compilation(source, level)
    names = (each.unique_name for each in compilation.kernels())
    return [KernelRef(Provider.COMPILED, name, (level,), compilation.key) for name in names]


def find_compiler() -> list[str]:
    name, *options = system.compiler("CC", "cc")
    path = shutil.which(name)
    if path is None:
        remedy = "pip install ziglang" if system.IS_WINDOWS else "install GCC or Clang"
        raise NoCompiler(f"there is no C compiler {name!r}; {remedy}, or set CC to one")
    return [os.path.abspath(path), *options]


@functools.cache
def _digest_of_headers() -> bytes:
    root = native.csrc_folder()
    patterns = ("include/*/*.h", "simd/*.h", "kernels/common/common.h", "kernels/elementwise/*.h")
    of_loops = ("jit/*.h", "kernels/linalg/factorizations.h")
    paths = sorted(path for pattern in patterns + of_loops for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
