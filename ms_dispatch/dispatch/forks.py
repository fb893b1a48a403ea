"""Makes a fork wait until no other thread is halfway through loading or registering something.

A child has only the thread that forked. What another was importing would stay half made there,
and locked for ever.
"""

from __future__ import annotations

import importlib._bootstrap
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from importlib.machinery import ExtensionFileLoader
from types import FrameType

from ms_dispatch import system

#: How long forks wait for one import or lock, whose thread may be waiting for the fork itself.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.002
_PACKAGE = __name__.partition(".")[0]

_locks: list[threading.RLock] = []
#: When forks stop waiting for each module, so that a pool of workers does not wait once for each.
_deadlines: dict[str, float] = {}


class _Fork(threading.local):
    """What this thread's fork has to see to afterwards."""

    def __init__(self) -> None:
        self.held: list[threading.RLock] = []
        #: The imports under way that are the forking thread's own, or none of our business.
        self.spared: set[str] = set()


_fork = _Fork()


def lock_held_across_forks() -> threading.RLock:
    """A re-entrant lock, for good, whose holder a fork waits for. Hold it only briefly."""
    lock = threading.RLock()
    _locks.append(lock)
    return lock


def _wait_for_other_threads() -> None:
    locks_deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        has_all = all(map(_take, _locks))
        awaited, _fork.spared = _survey_frames() if _has_gil() else _survey_module_locks(has_all)
        now = time.monotonic()
        deadlines = [_deadlines.setdefault(name, now + _PATIENCE_SECONDS) for name in awaited]
        if now > max(deadlines, default=0 if has_all else locks_deadline):
            return
        # Those who are waited for may need these locks to finish.
        _release_locks()
        time.sleep(_POLL_SECONDS)


def _take(lock: threading.RLock) -> bool:
    is_taken = lock.acquire(timeout=_POLL_SECONDS)
    if is_taken:
        _fork.held.append(lock)
    return is_taken


def _release_locks() -> None:
    while _fork.held:
        _fork.held.pop().release()


def _has_gil() -> bool:
    return getattr(sys, "_is_gil_enabled", lambda: True)()


def _timed(imports: Sequence[str]) -> list[str]:
    """Of nested imports, those that each get their own patience.

    Those that a child can load afresh count as one.
    """
    return [*imports[:1], *(name for name in imports[1:] if not _loads_afresh(name))]


def _loads_afresh(name: str) -> bool:
    """Whether it is one of our Python modules. A compiled one is initialized once, if only half."""
    loader = getattr(sys.modules.get(name), "__loader__", None)
    return _is_library_module(name) and not isinstance(loader, ExtensionFileLoader)


def _survey_module_locks(has_all_locks: bool) -> tuple[list[str], set[str]]:
    """What other threads import from within our modules, and what else is being imported.

    With no GIL, the frames of a thread that is running cannot be read safely. So while another
    thread holds one of our locks, to load a plugin say, any import may be its work for us.
    """
    references = importlib._bootstrap._module_locks.copy()  # type: ignore[attr-defined]
    owners = {name: getattr(lock(), "owner", None) for name, lock in references.items()}
    importers = {owner for name, owner in owners.items() if _is_library_module(name)}
    importers = importers if has_all_locks else set(owners.values())
    importers -= {None, threading.get_ident()}
    awaited = [name for name, owner in owners.items() if owner in importers]
    # A lock that is free now may be taken for us before the fork, as other threads keep running.
    taken = {name for name, owner in owners.items() if owner is not None}
    return _timed(awaited), taken.difference(awaited)


def _survey_frames() -> tuple[list[str], set[str]]:
    """What other threads import for us, and what else is being imported."""
    timed, others = [], set()
    for top, is_own in _innermost_frames():
        imports = dict(_imports_on_stack(top))
        awaited = [name for name, is_for_us in imports.items() if is_for_us and not is_own]
        others |= imports.keys() - awaited
        timed += _timed(awaited)
    return timed, others


def _innermost_frames() -> list[tuple[FrameType, bool]]:
    """That of each thread, and whether it is this thread. Idents will not do under gevent."""
    # Holding this frame in a variable would keep every caller's variables alive in a cycle.
    own = id(sys._getframe())
    return [(frame, id(frame) == own) for frame in sys._current_frames().values()]


def _imports_on_stack(top: FrameType) -> Iterator[tuple[str, bool]]:
    """Each module that a thread is importing, and whether it is ours or our code led to it."""
    frames = [top]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    is_for_us = False
    for frame in reversed(frames):
        if frame.f_code.co_name == "_find_and_load" and "importlib" in frame.f_code.co_filename:
            name = frame.f_locals.get("name", "")
            is_for_us = is_for_us or _is_library_module(name)
            yield name, is_for_us
        else:
            is_for_us = is_for_us or _is_library_module(str(frame.f_globals.get("__name__")))


def _is_library_module(name: str) -> bool:
    """The command line does not count, as whole programs run under it."""
    package, *path = name.split(".")
    return package == _PACKAGE and path[:1] != ["cli"]


def _recover_in_child() -> None:
    """Where the wait was given up, frees what the lost threads held, to be loaded afresh."""
    for lock in _locks:
        if lock not in _fork.held:
            lock._at_fork_reinit()  # type: ignore[attr-defined]
    _release_locks()
    module_locks = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    for name in module_locks.keys() - _fork.spared:
        module_locks.pop(name, None)
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if getattr(spec, "_initializing", False):
            del sys.modules[name]


system.register_at_fork(
    before=_wait_for_other_threads, after_in_parent=_release_locks, after_in_child=_recover_in_child
)
