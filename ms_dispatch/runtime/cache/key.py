"""All that decides a plan besides the model and its options: the build, the CPU, the registries."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder

import numpy as np

from ms_dispatch import cache_folder, lazy
from ms_dispatch.cache_folder import Unusable
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.native.tables import cpu_features
from ms_dispatch.runtime.cache import files

_PACKAGE = os.path.dirname(lazy.__file__)
_CODE = (".py", ".so", ".pyd")
#: A file's times are coarse, so they tell nothing of one that changed more recently than this.
_SETTLED_NS = 2 * 10**9
#: Until these are imported, nothing can have been registered, pinned or put in scope.
_CHANGEABLE = ("ms_dispatch.dispatch.registry", "ms_dispatch.dispatch.scope")


def key_of(*parts: object) -> str:
    """The digest of plain values."""
    return files.digest_of(ascii(parts).encode()).hex()


def surroundings() -> tuple[object, ...]:
    variables = sorted(
        (name, os.environ[name])
        for name in os.environ
        if name.startswith("MS_DISPATCH_") and not name.startswith("MS_DISPATCH_CACHE")
    )
    return _build(), sorted(cpu_features()), variables


def departures() -> list[object]:
    """How the registries, pins and scope differ from those that ms_dispatch comes with."""
    load_plugins()
    if not any(name in sys.modules for name in _CHANGEABLE):
        return []
    from ms_dispatch.dispatch.departures import Unversioned, described

    try:
        return described()
    except Unversioned as error:
        raise Unusable(f"{error} has no version, so it could change unnoticed") from None


def require_same_code() -> list[tuple[str, os.stat_result]]:
    """The package's files, which must still be those that this process runs."""
    code = sorted(_code_under(_PACKAGE))
    if any(status.st_mtime_ns > lazy.IMPORTED_AT_NS for _, status in code):
        raise Unusable("ms_dispatch has changed on disk since it was imported")
    return code


@functools.cache
def _build() -> tuple[object, ...]:
    # A plan cites the files that registered its kernels, and may hold function bodies from onnx.
    return _digest_of_code(), _PACKAGE, sys.version, np.__version__, _onnx_version()


def _digest_of_code() -> str:
    """Reading it all is a large part of a start, so the digest is kept while no file changes."""
    code = require_same_code()
    stamps = [files.stamp_of(status) for _, status in code]
    folder = cache_folder.subfolder("builds")
    memo = os.path.join(folder, key_of(_PACKAGE, sys.version))
    with suppress(OSError, Unusable):
        known, _ = files.read(memo, stamps)
        cache_folder.mark_used(memo)
        return str(known)
    digest = key_of([(path, files.digest_of_file(path)) for path, _ in code])
    if all(status.st_ctime_ns < time.time_ns() - _SETTLED_NS for _, status in code):
        with suppress(OSError, Unusable):
            cache_folder.create(folder)
            with files.writing(memo) as writer:
                writer.finish(stamps, digest)
    return digest


def _code_under(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for item in os.scandir(folder):
        if item.name.endswith(_CODE):
            yield item.path, item.stat()
        elif item.is_dir() and item.name not in ("__pycache__", "csrc"):
            yield from _code_under(item.path)


def _onnx_version() -> bytes | None:
    """Importing onnx takes longer than a whole start."""
    spec = PathFinder.find_spec("onnx")
    if spec is None or spec.origin is None:
        return None
    version = os.path.join(os.path.dirname(spec.origin), "version.py")
    return files.digest_of_file(version if os.path.exists(version) else spec.origin)
