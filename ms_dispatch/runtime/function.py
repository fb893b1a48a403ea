"""Function: plans on a miss, and otherwise runs without Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from ms_dispatch.dispatch.locks import ForkSafeLock
from ms_dispatch.errors import InputError
from ms_dispatch.native import _native
from ms_dispatch.program import Deferred, Program
from ms_dispatch.program.tasks import Call
from ms_dispatch.runtime.linker import Plan, link
from ms_dispatch.runtime.threads import MOST_THREADS, default_threads

Rewrite = Callable[[Program], Program]


class Function(_native.Function):
    """Runs the Program that `plan(arguments)` gives, and keeps it for the calls that it serves.

    `function(*arguments)` returns a list of outputs that belong to the caller. Any number of
    threads may call at once. `threads` is how many one kernel may use; 0 means all that the
    process has. `guard_bytes` is for tests: it poisons memory, and fails a kernel that writes
    outside its buffers.
    """

    def __init__(self, plan: Plan, threads: int = 0, *, guard_bytes: bool = False) -> None:
        if threads < 0:
            raise InputError(f"the number of threads is {threads}; it must be 0 or more")
        self.plan = plan
        self.threads = min(threads, MOST_THREADS) or default_threads()
        self.guard_bytes = guard_bytes
        self._planning = ForkSafeLock()
        self._variants: dict[Hashable, Function] = {}

    @property
    def programs(self) -> tuple[Program, ...]:
        """The cached Programs, the most recently used first."""
        return tuple(executable.image.program for executable in self._executables)

    def add(self, program: Program) -> None:
        """Caches a Program that was planned ahead of its first call."""
        self._load(program)

    def continuation(self, action: Deferred | Call) -> Function | None:
        """The Function behind a deferred or calling task of a cached Program."""
        for executable in self._executables:
            image = executable.image
            for task, step in zip(image.program.tasks, image.steps, strict=True):
                if task.action is action:
                    nested: Function = step.subject
                    return nested
        return None

    def variant(self, key: Hashable, rewrite: Rewrite, *, calls_too: bool) -> Function:
        """A Function that runs this one's Programs as `rewrite` changes them, without replanning.

        The rewrite also reaches what deferred tasks lead to, and with `calls_too` what calling
        tasks do. Asking again with the same key gives the same Function.
        """
        followed = (Deferred, Call) if calls_too else (Deferred,)
        plan = functools.partial(self._rewritten, rewrite, followed)
        return self._variants.setdefault(key, self._nest(plan))

    def _rewritten(
        self,
        rewrite: Rewrite,
        followed: tuple[type[Deferred | Call], ...],
        arguments: Sequence[Any],
    ) -> Program:
        image = self._miss(arguments).image
        tasks = list(image.program.tasks)
        for index, (task, step) in enumerate(zip(tasks, image.steps, strict=True)):
            if isinstance(task.action, followed):
                plan = functools.partial(step.subject._rewritten, rewrite, followed)
                tasks[index] = replace(task, action=type(task.action)(plan))
        return rewrite(replace(image.program, tasks=tasks))

    def _load(self, program: Program) -> _native.Executable:
        executable = _native.Executable(link(program, self.threads, self.guard_bytes, self._nest))
        self._insert(executable)
        return executable

    def _nest(self, plan: Plan) -> Function:
        nested = Function(plan, self.threads, guard_bytes=self.guard_bytes)
        nested._planning = self._planning
        return nested

    def _miss(self, arguments: Sequence[Any]) -> _native.Executable:
        with self._planning():
            # Another thread may have planned for the same arguments while this one waited.
            return self._find(arguments) or self._load(self.plan(arguments))
