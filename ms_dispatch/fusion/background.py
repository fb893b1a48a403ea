"""Kernels that are made on other threads, one at a time, while the program goes on."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ms_dispatch.dispatch.locks import ForkSafeLock

_POLL_SECONDS, _LONGEST_EXIT_SECONDS = 0.01, 2.0

_turn = ForkSafeLock()
_started: weakref.WeakSet[Job] = weakref.WeakSet()


class Job:
    """Once it has been started, `make` gives the `kernel` or raises the `error`.

    `interrupt` is called from another thread, and should make `make` end soon.
    """

    def __init__(self, make: Callable[[], Any], interrupt: Callable[[], None]) -> None:
        self.kernel: Callable[..., Any] | None = None
        self.error: Exception | None = None
        self._make, self._interrupt = make, interrupt
        self._is_cancelled, self._process = False, os.getpid()
        self.on_success: Callable[[], None] = lambda: None
        self._starting, self._ended = threading.Lock(), threading.Event()

    @property
    def is_over(self) -> bool:
        """Once cancelled, or in a forked child, it may have neither a kernel nor an error."""
        return self._ended.is_set() or self._process != os.getpid()

    @property
    def is_running(self) -> bool:
        return self._starting.locked() and not self.is_over

    def start(self) -> None:
        """Any later call does nothing."""
        if self._starting.acquire(blocking=False):
            _started.add(self)
            try:
                threading.Thread(target=self._run, name="ms_dispatch cc", daemon=True).start()
            except RuntimeError as error:
                self.error = error
                self._ended.set()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for a job that has been started, or that another thread is starting."""
        if not self.is_over:
            self._ended.wait(seconds)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._process == os.getpid():
            self._interrupt()

    def _run(self) -> None:
        try:
            with _turn():
                self.kernel = None if self._is_cancelled else self._make()
        except Exception as error:
            self.error = None if self._is_cancelled else error
        finally:
            self._ended.set()
        if self.kernel is not None:
            self.on_success()


@atexit.register
def cancel_all() -> None:
    """A process neither waits for a compiler, nor leaves one or its files behind."""
    deadline = time.monotonic() + _LONGEST_EXIT_SECONDS
    while (jobs := [job for job in _started if not job.is_over]) and time.monotonic() < deadline:
        for job in jobs:
            job.cancel()
        jobs[0].wait(_POLL_SECONDS)


def wait_for_all() -> None:
    """Blocks until the jobs that have been started are over."""
    for job in list(_started):
        job.wait()
