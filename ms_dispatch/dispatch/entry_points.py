"""Loads the Python packages that advertise kernels, when kernels are first needed."""

from __future__ import annotations

import os
import sys
import warnings

from ms_dispatch.dispatch.forks import lock_held_across_forks
from ms_dispatch.text import printable

GROUP = "ms_dispatch.plugins"

_lock = lock_held_across_forks()
#: The process that began the loading. A child forked in the middle of it begins again.
_started_in: int | None = None
_has_finished = False


def load_plugins() -> None:
    """Imports every entry point of the group, once, and calls those that name a function."""
    global _started_in, _has_finished
    if _has_finished:
        return
    with _lock:
        if _has_finished or _started_in == os.getpid():
            return
        _started_in = os.getpid()
        try:
            if any(map(_may_advertise, sys.path)):
                _load_all()
        finally:
            _has_finished = True


def is_loading() -> bool:
    return _started_in is not None and not _has_finished


def _may_advertise(folder: str) -> bool:
    """A quick look, as importing importlib.metadata takes longer than loading a small model."""
    try:
        names = os.listdir(folder or ".")
    except NotADirectoryError:
        return True  # an archive
    except OSError:
        return False
    for name in names:
        if not name.endswith((".dist-info", ".egg-info")):
            continue
        path = f"{folder or '.'}/{name}/entry_points.txt"
        # Most have none, and asking is much quicker than failing to open it.
        if os.access(path, os.F_OK):
            try:
                with open(path, "rb", buffering=0) as file:
                    if GROUP.encode() in file.read():
                        return True
            except OSError:
                continue
    return False


def _load_all() -> None:
    from importlib import metadata

    from ms_dispatch.dispatch.registry import recording

    for entry in sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name):
        with recording() as handles:
            try:
                loaded = entry.load()
                if callable(loaded):
                    loaded()
            except (Exception, SystemExit) as error:
                for handle in handles:
                    handle.remove()
                problem = f"{type(error).__name__}: {error}"
                message = (
                    f"skipped the ms_dispatch plugin {entry.name!r} ({entry.value}): {problem}"
                )
                warnings.warn(printable(message), RuntimeWarning, stacklevel=2)
