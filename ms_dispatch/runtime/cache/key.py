"""All that decides a plan besides the model and its options: the build, the CPU, the registries."""

from __future__ import annotations

import functools
import marshal
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder

import numpy as np

from ms_dispatch import cache_folder, lazy, system
from ms_dispatch.cache_folder import Unusable
from ms_dispatch.dispatch.entry_points import load_plugins
from ms_dispatch.native.tables import cpu_features
from ms_dispatch.runtime.cache import files

_NAME, _PACKAGE = lazy.__package__, os.path.dirname(lazy.__file__)
#: A checkout may also hold the modules of other Pythons, which are no part of this build.
_CODE = (".py", *EXTENSION_SUFFIXES)
#: No session runs any code from these, and looking at each file is a seventh of a warm start.
SKIPPED_FOLDERS = ("__pycache__", "csrc", "cli", "codegen", "tracing")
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


def require_same_code() -> None:
    """The modules that have made a plan must be those that its key was made of."""
    ours = [each for name, each in sys.modules.copy().items() if name.partition(".")[0] == _NAME]
    paths = filter(None, (getattr(module, "__file__", None) for module in ours))
    _require_older_than_import(os.stat(path).st_mtime_ns for path in paths)


def _require_older_than_import(times_ns: Iterable[int]) -> None:
    if max(times_ns, default=0) > lazy.IMPORTED_AT_NS:
        raise Unusable("ms_dispatch has changed on disk since it was imported")


def _stamps_of_code() -> dict[str, files.Stamp]:
    code, folders = {}, [_PACKAGE]
    for folder in folders:
        for item in os.scandir(folder):
            if item.name[item.name.find(".") :] in _CODE:
                code[item.path] = files.stamp_of(item.stat())
            elif item.name not in SKIPPED_FOLDERS and item.is_dir():
                folders.append(item.path)
    _require_older_than_import(modified for _, modified, _, _ in code.values())
    return code


@functools.cache
def _build() -> tuple[object, ...]:
    # A plan cites the files that registered its kernels, and may hold function bodies from onnx.
    return _digest_of_code(), _PACKAGE, sys.version, np.__version__, _onnx_version()


def _digest_of_code() -> str:
    """Reading it all is a large part of a start, so the digest is kept while no file changes."""
    code = _stamps_of_code()
    # In this version of the format, equal values give equal bytes.
    stamps = files.digest_of(marshal.dumps(list(code.values()), 2))
    folder = cache_folder.subfolder("builds")
    memo = os.path.join(folder, key_of(_PACKAGE, sys.version))
    with suppress(OSError, Unusable):
        known, _ = files.read(memo, stamps)
        cache_folder.mark_used(memo)
        return str(known)
    digest = files.digest_of_files(sorted(code)).hex()
    last_change = max(changed for _, _, changed, _ in code.values())
    # Without times of change, other code can have the same stamps.
    if system.HAS_CHANGE_TIMES and last_change < time.time_ns() - _SETTLED_NS:
        with suppress(OSError, Unusable):
            cache_folder.create(folder)
            with files.writing(memo) as writer:
                writer.finish(stamps, digest)
    return digest


def _onnx_version() -> bytes | None:
    """Importing onnx takes longer than a whole start."""
    spec = PathFinder.find_spec("onnx")
    if spec is None or spec.origin is None:
        return None
    version = os.path.join(os.path.dirname(spec.origin), "version.py")
    return files.digest_of_file(version if os.path.exists(version) else spec.origin)
