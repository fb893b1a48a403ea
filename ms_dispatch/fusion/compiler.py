"""Runs the system's C compiler, unless the cache of compiled kernels has its result."""

from __future__ import annotations

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from ms_dispatch import native
from ms_dispatch.errors import KernelError
from ms_dispatch.native import compiled
from ms_dispatch.program import KernelRef, Provider

_FLAGS = ("-std=c11", "-O3", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno")
_FLAGS_OF_LEVEL = {"avx2": ("-march=x86-64-v3",), "avx512": ("-march=x86-64-v4",)}
_LONGEST_WAIT_SECONDS = 600


def load(source: str, level: str) -> list[KernelRef]:
    """The kernels of a plugin written in C, built for one ISA level."""
    command = [*_compiler(), *_FLAGS, "-fno-trapping-math", *_FLAGS_OF_LEVEL.get(level, ())]
    program = os.stat(command[0])
    identity = (source, command, level, os.uname().machine, program.st_size, program.st_mtime_ns)
    key = hashlib.sha256(repr(identity).encode() + _digest_of_headers()).hexdigest()
    if compiled.read_entry(key) is None:
        compiled.write_entry(key, _compile(command, source))
    kernels = compiled.load_entry(key)
    return [KernelRef(Provider.COMPILED, each.unique_name, (level,), key) for each in kernels]


def _compiler() -> list[str]:
    name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    path = shutil.which(name)
    if path is None:
        raise KernelError(f"there is no C compiler {name!r}; set CC to one")
    return [os.path.abspath(path), *options]


@functools.cache
def _digest_of_headers() -> bytes:
    root = native.csrc_folder()
    patterns = ("include/*/*.h", "simd/*.h", "kernels/common/common.h", "kernels/elementwise/*.h")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _compile(command: list[str], source: str) -> bytes:
    root = native.csrc_folder()
    with tempfile.TemporaryDirectory(dir=compiled.cache_folder()) as folder:
        Path(folder, "fused.c").write_text(source)
        done = subprocess.run(
            [*command, f"-I{root}", f"-I{root / 'include'}", "fused.c", "-o", "fused.so", "-lm"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LONGEST_WAIT_SECONDS,
        )
        if done.returncode != 0:
            raise KernelError(f"{command[0]} ended with {done.returncode}: {done.stderr[-500:]}")
        return Path(folder, "fused.so").read_bytes()
