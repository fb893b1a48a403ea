"""The cache of compiled kernels.

An entry is a shared library followed by its SHA-256, and appears by an atomic rename. So any
number of processes may share the cache, and a damaged entry is noticed.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

from ms_dispatch.errors import KernelError
from ms_dispatch.native.plugins import PluginKernel, load_library

_DIGEST_BYTES = hashlib.sha256().digest_size
_loaded: dict[str, tuple[PluginKernel, ...]] = {}


def cache_folder() -> Path:
    """What is in it gets run, so no one else may be able to write there."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ms_dispatch")
    folder = Path(os.environ.get("MS_DISPATCH_CACHE") or default, "kernels").absolute()
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise KernelError(f"the kernel cache {folder} can be written by another user")
    return folder


def read_entry(key: str) -> bytes | None:
    """The library under `key`, unless it is missing or damaged."""
    try:
        content = (cache_folder() / f"{key}.so").read_bytes()
    except OSError:
        return None
    library, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return library if hashlib.sha256(library).digest() == digest else None


def write_entry(key: str, library: bytes) -> None:
    cache = cache_folder()
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        entry = Path(folder, f"{key}.so")
        entry.write_bytes(library + hashlib.sha256(library).digest())
        entry.chmod(0o600)
        entry.replace(cache / entry.name)


def load_entry(key: str) -> tuple[PluginKernel, ...]:
    """Opens the library under `key` for the life of the process, and describes its kernels."""
    if key not in _loaded:
        library = read_entry(key)
        if library is None:
            raise KernelError(f"the kernel cache {cache_folder()} has lost its entry {key}")
        # A copy is loaded, since a library that changed on disk while mapped would crash us.
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            copy = Path(folder, f"{key}.so")
            copy.write_bytes(library)
            _loaded[key] = load_library(copy)
    return _loaded[key]
