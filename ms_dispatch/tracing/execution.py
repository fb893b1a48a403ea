"""Turns a traced segment into a cheap callable: by the planner, and for a loop by a builder."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from ms_dispatch import runtime
from ms_dispatch.dispatch import Place
from ms_dispatch.dispatch.locks import ForkSafeLock
from ms_dispatch.dispatch.registry import Handle, is_ours
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.fusion.background import Job
from ms_dispatch.fusion.compiler import NoCompiler
from ms_dispatch.fusion.registry import CAPTURE
from ms_dispatch.graph import Array
from ms_dispatch.graph.traced import TracedSegment
from ms_dispatch.plan import Snapshot
from ms_dispatch.plan.report import Report, report_of
from ms_dispatch.plan.traced.planner import Declined as Declined
from ms_dispatch.plan.traced.planner import TracedPlanner
from ms_dispatch.program import Provenance
from ms_dispatch.text import printable
from ms_dispatch.tracing.machine_code import PrintableSegment

Call = Callable[..., list[Any]]

#: The compiler starts with the second call, or once the first has taken this long.
_LONG_CALL_SECONDS = 0.2


class Runner:
    """`call(*arrays)` gives a list of the outputs, with None for those that update an input.

    A call that raises has changed nothing. `call` is replaced as quicker ways become ready.
    The registries count as they are now, though planning and compiling wait for the first call.
    """

    def __init__(self, segment: TracedSegment) -> None:
        self._segment, self._snapshot = segment, Snapshot()
        self._use_planner([])
        self.call: Call = self._call_first
        self._choosing = ForkSafeLock()
        self._loop: PrintableSegment | None = None
        self._builder: Handle | None = None
        self._job: Job | None = None
        self._control = runtime.RunControl()
        #: Why a loop runs as tasks, while it does.
        self._why_planned = ""

    @property
    def is_compiling(self) -> bool:
        return self._job is not None and self._job.is_running

    @property
    def updates_an_argument(self) -> bool:
        return bool(self._segment.updates)

    @property
    def copies_an_argument(self) -> bool:
        """Whether it is left with tasks that copy a large array to write a part of it."""
        return self._planner.copies_an_argument and self.call is self._planned

    def report(self) -> Report:
        """The tasks of the latest run."""
        if self._builder is None or self._loop is None or self._why_planned:
            notes = [self._provenance("tasks", self._why_planned)] if self._why_planned else []
            if why := self._planner.why_declined:
                notes.append(self._provenance("Python", f"calls are left to Python where {why}"))
            return Report((*notes, *report_of(self._function).tasks))
        reason = f"built whole by {_name(self._builder)}, the newest builder for {CAPTURE}"
        called = (task for _, each in self._loop.call_outs for task in report_of(each).tasks)
        return Report((self._provenance("machine code", reason, self._builder.source), *called))

    def wait(self) -> None:
        """Blocks until `call` is as fast as it will get, given the calls so far."""
        if (job := self._job) is not None:
            job.start()
            job.wait()
            self._settle(job)

    def _provenance(self, kernel: str, reason: str, source: str = "") -> Provenance:
        loops = (node for node in self._segment.graph.walk() if node.op == "Loop")
        names = tuple(dict.fromkeys(name for node in loops for name in node.names))
        return Provenance(kernel, Place("cpu"), "Loop", names, reason, source)

    def _use_planner(self, transposed: list[int]) -> None:
        planner = self._planner = TracedPlanner(self._segment, self._snapshot, transposed)
        self._function = runtime.Function(planner.plan)
        updates = [(output, *update) for output, update in self._segment.updates.items()]
        self._planned = runtime.Transaction(self._function, updates, transposed)

    def _choose_call(self, arrays: tuple[Array, ...]) -> None:
        # A Program reads C's order, so weights that lie in Fortran's would be copied on each call.
        turned = {at for at, x in enumerate(arrays) if x.flags.fnc}
        if transposed := sorted(turned.difference(self._segment.updated_inputs)):
            self._use_planner(transposed)
        if self._segment.has_loop:
            self._ask_for_machine_code(arrays)
        else:
            self.call = self._call_watching

    def _call_watching(self, *arrays: Array) -> list[Any]:
        """Machine code writes in place even where tasks cannot, as where sizes depend on data."""
        results = self._planned(*arrays)
        with self._choosing():
            if self.call == self._call_watching:
                self.call = self._planned
                if self._planner.copies_an_argument:
                    self._ask_for_machine_code(arrays)
        return results

    def _ask_for_machine_code(self, arrays: tuple[Array, ...]) -> None:
        self.call, self._why_planned = self._planned, f"no builder for {CAPTURE} took it"
        snapshot = self._snapshot
        if snapshot.places[0].target == "cpu" and all(map(is_ours, snapshot.formats.handles())):
            self._build(PrintableSegment(self._segment, snapshot, arrays))
        else:
            self._why_planned = "machine code would not heed the scope or the storage formats"

    def _call_first(self, *arrays: Array) -> list[Any]:
        with self._choosing():
            if self.call == self._call_first:
                self._choose_call(arrays)
        if (job := self._job) is None:
            return self.call(*arrays)
        # Many a segment serves one call, and then gives way to one for any size.
        timer = threading.Timer(_LONG_CALL_SECONDS, job.start)
        timer.daemon = True
        timer.start()
        try:
            return self._call_until_done(job, arrays)
        finally:
            timer.cancel()

    def _build(self, loop: PrintableSegment) -> None:
        for builder in self._snapshot.builders.handles(CAPTURE, True):
            self._loop, self._builder = loop, builder
            try:
                kernel = builder.value().build(loop)
                if isinstance(kernel, Job):
                    self._await(kernel, loop)
                elif kernel is not None:
                    self.call, self._why_planned = kernel, ""
            except Exception as error:
                self._give_up(error)
                return
            if kernel is not None:
                return

    def _await(self, job: Job, loop: PrintableSegment) -> None:
        # A long run starts again as machine code, unless a user's kernel would see that.
        may_restart = not any(map(loop.is_overridden, self._segment.graph.walk()))
        job.on_success = functools.partial(setattr, self._control, "terminate", may_restart)
        weakref.finalize(self, job.cancel)
        self._job, self._why_planned = job, "its machine code is not ready yet"
        self.call = functools.partial(self._call_meanwhile, job)

    def _call_meanwhile(self, job: Job, *arrays: Array) -> list[Any]:
        job.start()
        return self._call_until_done(job, arrays)

    def _call_until_done(self, job: Job, arrays: tuple[Array, ...]) -> list[Any]:
        if not job.is_over:
            try:
                return self._planned.run(arrays, self._control)
            except runtime.Terminated:
                pass
        self._settle(job)
        return self.call(*arrays)

    def _settle(self, job: Job) -> None:
        self._job = None
        if job.kernel is not None:
            self.call, self._why_planned = job.kernel, ""
        elif job.error is not None:
            self._give_up(job.error)
        else:
            # The job was cancelled, or the process has forked and it stayed with the parent.
            self.call = self._call_first

    def _give_up(self, error: Exception) -> None:
        assert self._builder is not None
        self.call = self._planned
        if isinstance(error, NoCompiler | UnsupportedError):
            self._why_planned = str(error)
            return
        self._why_planned = f"{_name(self._builder)} failed ({type(error).__name__}: {error})"
        message = f"a captured loop runs without machine code, as {self._why_planned}"
        warnings.warn(printable(message), RuntimeWarning, stacklevel=2)


def _name(builder: Handle) -> str:
    return str(getattr(builder.value, "__name__", builder.value))
