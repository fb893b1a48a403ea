"""Turns a traced segment into a cheap callable."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ms_dispatch import runtime
from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph.traced import TracedSegment
from ms_dispatch.plan import Snapshot
from ms_dispatch.plan.report import Report, report_of
from ms_dispatch.plan.traced.planner import TracedPlanner


class Declined(UnsupportedError):
    """Python would be quicker for this call."""


class Runner:
    """`call(*arrays)` gives a list of the outputs, with None for those that update an input.

    A call that raises has changed nothing.
    """

    def __init__(self, segment: TracedSegment) -> None:
        self._function = runtime.Function(TracedPlanner(segment, Snapshot()).plan)
        updates = list(segment.updates.items())
        self.call: Callable[..., list[Any]] = runtime.Transaction(self._function, updates)

    def report(self) -> Report:
        return report_of(self._function)

    def wait(self) -> None:
        """Blocks until `call` is as fast as it will get."""


def prepare(segment: TracedSegment) -> Runner:
    return Runner(segment)
