"""What `enable_profiling` records, until `end_profiling` or the session's end writes it."""

from __future__ import annotations

import functools
import itertools
import json
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from ms_dispatch import runtime
from ms_dispatch.dispatch.locks import ForkSafeLock
from ms_dispatch.files import replacing
from ms_dispatch.ort.environment import CPU_PROVIDER, warn
from ms_dispatch.ort.errors import BadDestination
from ms_dispatch.runtime.profile import Span, trace_event
from ms_dispatch.runtime.profiler import MAX_SPANS


class _Run(NamedTuple):
    """Times are nanoseconds of `perf_counter`, which is the executor's clock on every system."""

    thread: int
    begin: int
    end: int


class Recording:
    """The profiled runs of one session. They are written when `owner` dies, if not before."""

    def __init__(self, owner: object, file_prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter_ns()
        self._stem = f"{os.fsdecode(file_prefix)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        self._folder = "" if os.path.isabs(self._stem) else os.getcwd()
        self._profilers: dict[runtime.NamedCall, runtime.Profiler] = {}
        self._runs: list[_Run] = []
        #: Those taken from the profilers, which a failed write must not lose.
        self._spans: list[Span] = []
        self._process = os.getpid()
        self._ending = ForkSafeLock()
        #: Empty until the trace is written.
        self._path = ""
        self._finalizer = weakref.finalize(owner, self._end_unasked)

    def recorded(
        self, call: runtime.NamedCall, profiler: Callable[[], runtime.Profiler]
    ) -> Callable[..., list[Any]]:
        """`call`, with its runs recorded for as long as the recording lasts."""
        if self._path:
            return call
        if call not in self._profilers:
            self._profilers[call] = profiler()
        return functools.partial(self._run, call, self._profilers[call])

    def end(self) -> str:
        """Writes a Chrome trace, once, to a file that was not there, and gives its path."""
        with self._ending():
            if not self._path:
                try:
                    self._path = self._write()
                except OSError as error:
                    raise BadDestination(f"cannot write the profile: {error}") from None
                self._finalizer.detach()
                self._profilers.clear()
                self._runs, self._spans = [], []
        return self._path

    def _end_unasked(self) -> None:
        # A forked child that never ran the session holds only a copy of its parent's runs.
        if self._process == os.getpid():
            try:
                self.end()
            except BadDestination as error:
                warn(str(error))

    def _write(self) -> str:
        name = self._claim_name()
        path = os.path.join(self._folder, name)
        try:
            with replacing(path) as file:
                file.write(json.dumps(self._events()).encode())
        except BaseException:
            with suppress(OSError):
                os.unlink(path)
            raise
        return name if os.path.abspath(name) == os.path.abspath(path) else path

    def _claim_name(self) -> str:
        for attempt in itertools.count():
            name = f"{self._stem}_{attempt}.json" if attempt else f"{self._stem}.json"
            with suppress(FileExistsError), open(os.path.join(self._folder, name), "xb"):
                break
        return name

    def _events(self) -> list[dict[str, Any]]:
        """With the names and arguments by which onnxruntime's tools sum up a trace."""
        events = [self._run_event(run) for run in list(self._runs)]
        for profiler in list(self._profilers.values()):
            self._spans += profiler.take()
        for span in self._spans:
            event = trace_event(span, self._origin)
            event["name"] += "_kernel_time"
            op_type = span.task.provenance.op.rpartition("::")[2]
            event["args"].update(op_name=op_type, provider=CPU_PROVIDER)
            events.append(event)
        # Those tools take whole microseconds, and divide by their sum.
        for event in events:
            begin, end = int(event["ts"]), int(event["ts"] + event["dur"])
            event.update(ts=begin, dur=max(end - begin, 1))
        return sorted(events, key=lambda event: event["ts"])

    def _run_event(self, run: _Run) -> dict[str, Any]:
        return {
            "name": "model_run",
            "cat": "Session",
            "ph": "X",
            "ts": (run.begin - self._origin) / 1e3,
            "dur": (run.end - run.begin) / 1e3,
            "pid": self._process,
            "tid": run.thread,
            "args": {},
        }

    def _run(
        self,
        call: runtime.NamedCall,
        profiler: runtime.Profiler,
        feed: Mapping[str, Any],
        control: runtime.RunControl | None,
    ) -> list[Any]:
        if self._path:
            return call(feed, control)
        if self._process != os.getpid():
            self._forget_the_parents_runs()
        begin = time.perf_counter_ns()
        try:
            return profiler.run(call.prepare(feed), control)
        finally:
            if len(self._runs) < MAX_SPANS:
                self._runs.append(_Run(threading.get_native_id(), begin, time.perf_counter_ns()))

    def _forget_the_parents_runs(self) -> None:
        self._process = os.getpid()
        self._runs, self._spans = [], []
        for profiler in list(self._profilers.values()):
            profiler.take()
