"""Runs the system's C compiler, behind a cache on disk.

An entry is a shared library followed by its SHA-256, and appears by an atomic rename. So any
number of processes may share the cache, and a damaged entry is noticed and built again.
"""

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
from ms_dispatch.native.plugins import PluginKernel

_FLAGS = ("-std=c11", "-O3", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno")
_FLAGS_OF_LEVEL = {"avx2": ("-march=x86-64-v3",), "avx512": ("-march=x86-64-v4",)}
_DIGEST_BYTES = hashlib.sha256().digest_size
_LONGEST_WAIT_SECONDS = 600
_loaded: dict[bytes, tuple[PluginKernel, ...]] = {}


def load(source: str, level: str) -> tuple[PluginKernel, ...]:
    """The kernels of a plugin written in C, built for one ISA level."""
    command = [*_compiler(), *_FLAGS, "-fno-trapping-math", *_FLAGS_OF_LEVEL.get(level, ())]
    program = os.stat(command[0])
    identity = (source, command, level, os.uname().machine, program.st_size, program.st_mtime_ns)
    key = hashlib.sha256(repr(identity).encode() + _digest_of_headers()).hexdigest()
    entry = _cache_folder() / f"{key}.so"
    library = _read(entry)
    if library is None:
        library = _compile(command, source, entry)
    digest = hashlib.sha256(library).digest()
    if digest not in _loaded:
        # A copy is loaded, since a library that changed on disk while mapped would crash us.
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            copy = Path(folder, entry.name)
            copy.write_bytes(library)
            _loaded[digest] = native.load_library(copy)
    return _loaded[digest]


def _compiler() -> list[str]:
    name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    path = shutil.which(name)
    if path is None:
        raise KernelError(f"there is no C compiler {name!r}; set CC to one")
    return [os.path.abspath(path), *options]


def _cache_folder() -> Path:
    """What is in it gets run, so no one else may be able to write there."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ms_dispatch")
    folder = Path(os.environ.get("MS_DISPATCH_CACHE") or default, "kernels").absolute()
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise KernelError(f"the kernel cache {folder} can be written by another user")
    return folder


@functools.cache
def _digest_of_headers() -> bytes:
    root = native.csrc_folder()
    patterns = ("include/*/*.h", "simd/*.h", "kernels/common.h", "kernels/pointwise_*.h")
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _read(entry: Path) -> bytes | None:
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    library, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return library if hashlib.sha256(library).digest() == digest else None


def _compile(command: list[str], source: str, entry: Path) -> bytes:
    root = native.csrc_folder()
    with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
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
        built = Path(folder, "fused.so")
        library = built.read_bytes()
        built.write_bytes(library + hashlib.sha256(library).digest())
        built.chmod(0o600)
        built.replace(entry)
    return library
