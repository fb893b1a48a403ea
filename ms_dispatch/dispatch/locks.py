"""A lock that a forked child can always take."""

from __future__ import annotations

import os
import threading


class ForkSafeLock:
    """Re-entrant. Each process has its own, as the thread that held a parent's is gone."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, threading.RLock())
