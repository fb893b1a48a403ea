"""The cache of compiled kernels.

An entry is a shared library followed by its SHA-256, and appears by an atomic rename. So any
number of processes may share the cache, and a damaged entry is noticed.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ms_dispatch import cache_folder as shared
from ms_dispatch import system
from ms_dispatch.errors import KernelError
from ms_dispatch.native.plugins import PluginKernel, load_library

_DIGEST_BYTES = hashlib.sha256().digest_size
_loaded: dict[str, tuple[PluginKernel, ...]] = {}
_unkept: dict[str, bytes] = {}


def cache_folder() -> Path:
    """Where libraries are written: the cache, or else the folder for temporary files."""
    with suppress(OSError):
        if folder := _kept_folder():
            shared.create(str(folder))
            if os.access(folder, os.W_OK):
                return folder
    return Path(tempfile.gettempdir())


def _kept_folder() -> Path | None:
    """What is in it gets run, so no one else may be able to write there."""
    try:
        return Path(shared.subfolder("kernels")) if shared.root() else None
    except shared.Unusable as error:
        raise KernelError(f"the kernel cache is not used: {error}") from None


def read_entry(key: str) -> bytes | None:
    """The library under `key`, unless it is missing or damaged."""
    if folder := _kept_folder():
        path = folder / f"{key}.so"
        with suppress(OSError, shared.Unusable):
            shared.require_trusted(str(path), path.stat())
            content = path.read_bytes()
            library, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
            if hashlib.sha256(library).digest() == digest:
                shared.mark_used(str(path))
                return library
    return _unkept.get(key)


def write_entry(key: str, library: bytes) -> None:
    """One that the cache has no room for serves this process alone."""
    content, cache = library + hashlib.sha256(library).digest(), cache_folder()
    if cache == _kept_folder():
        with suppress(OSError, shared.Unusable):
            shared.make_room(len(content))
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                entry = Path(folder, f"{key}.so")
                entry.write_bytes(content)
                entry.chmod(0o600)
                entry.replace(cache / entry.name)
            return
    _unkept[key] = library


def load_entry(key: str) -> tuple[PluginKernel, ...]:
    """Opens the library under `key` for the life of the process, and describes its kernels."""
    if key not in _loaded:
        library = read_entry(key)
        if library is None:
            raise KernelError(f"the kernel cache {cache_folder()} has lost its entry {key}")
        _loaded[key] = _load_copy(key, library)
    return _loaded[key]


def _load_copy(key: str, library: bytes) -> tuple[PluginKernel, ...]:
    """A copy is loaded, since a library that changed on disk while mapped would crash us."""
    cache = cache_folder()
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        copy = Path(folder, f"{key}.so")
        copy.write_bytes(library)
        if not system.LOCKS_MAPPED_FILES:
            return load_library(copy)
        # This copy cannot be removed once it is loaded, so it is one that processes share and the
        # cache evicts. It is named by its content: if it is locked, another has loaded the same.
        lasting = cache / f"{hashlib.sha256(library).hexdigest()}.dll"
        with suppress(PermissionError):
            copy.replace(lasting)
        return load_library(lasting)
