"""What `enable_profiling` records, until `end_profiling` writes it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from ms_dispatch import runtime


class Recording:
    """The profiled runs of one session."""

    def __init__(self, file_prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{file_prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._profilers: dict[runtime.NamedCall, runtime.Profiler] = {}
        self._has_ended = False

    def recorded(
        self, call: runtime.NamedCall, profiler: Callable[[], runtime.Profiler]
    ) -> Callable[..., list[Any]]:
        """`call`, with its runs recorded for as long as the recording lasts."""
        if self._has_ended:
            return call
        if call not in self._profilers:
            self._profilers[call] = profiler()
        return functools.partial(self._run, call, self._profilers[call])

    def end(self) -> str:
        """Writes a Chrome trace, once, and gives its path."""
        if not self._has_ended:
            spans = [span for each in list(self._profilers.values()) for span in each.take()]
            runtime.Profile(spans).save(self._path)
            self._has_ended = True
            self._profilers.clear()
        return self._path

    def _run(
        self,
        call: runtime.NamedCall,
        profiler: runtime.Profiler,
        feed: Mapping[str, Any],
        control: runtime.RunControl | None,
    ) -> list[Any]:
        if self._has_ended:
            return call(feed, control)
        return profiler.run(call.prepare(feed), control)
