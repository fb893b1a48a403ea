"""Runs a Function's Programs with profiling marks around their tasks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ms_dispatch.dispatch import Registry
from ms_dispatch.native._native import RunControl
from ms_dispatch.program import Program, Task, tasks
from ms_dispatch.runtime.builtin import kernels
from ms_dispatch.runtime.externals import Externals
from ms_dispatch.runtime.function import Function
from ms_dispatch.runtime.kernel import TaskMaker
from ms_dispatch.runtime.profile import Span

#: A profiler that is never emptied stops recording here.
MAX_SPANS = 1_000_000

_Item = TypeVar("_Item")


class Profiler:
    """The marks are in Programs of its own, so the Function's runs pay nothing for them."""

    def __init__(self, function: Function, runtime_kernels: Registry = kernels) -> None:
        rewrite = functools.partial(_marked, runtime_kernels)
        self._function = function.variant("profile", rewrite, calls_too=True)
        self._spans: list[Span] = []

    def run(self, arguments: Sequence[object], control: RunControl | None = None) -> list[Any]:
        """The Function's outputs. The run is recorded for `take`, even if it fails."""
        control = RunControl() if control is None else control
        try:
            return self._function.run(arguments, control)
        finally:
            spans = [Span(*row) for row in _drain(control._spans)]
            self._spans += spans[: max(0, MAX_SPANS - len(self._spans))]

    def take(self) -> list[Span]:
        """The spans of the runs since the last call."""
        return _drain(self._spans)

    def measure(self, arguments: Sequence[object]) -> list[Span]:
        """The spans of one run. If it is the first, another comes before it to warm the memory."""
        if not self._function.programs:
            self._function.run(arguments)
        control = RunControl()
        self._function.run(arguments, control)
        return [Span(*row) for row in control._spans]


def _drain(shared: list[_Item]) -> list[_Item]:
    """Empties a list that other threads may be filling or draining."""
    taken = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(shared.pop())
    return taken


def _marked(registry: Registry, program: Program, externals: Externals) -> Program:
    make = TaskMaker(registry, externals, "Profile")
    marked: list[Task] = []
    for task in program.tasks:
        does_work = not isinstance(task.action, tasks.Control | tasks.Deferred | tasks.Call)
        marked += make("profiling", "times a task", task=task) if does_work else [task]
    return replace(program, tasks=marked)
