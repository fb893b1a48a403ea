"""Function: plans on a miss, and otherwise runs without Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from ms_dispatch.dispatch.locks import ForkSafeLock
from ms_dispatch.errors import InputError
from ms_dispatch.native import _native
from ms_dispatch.runtime.threads import MAX_THREADS, default_threads

# Programs from the plan cache come linked, so a Function may never need these.
if TYPE_CHECKING:
    from ms_dispatch.program import Program
    from ms_dispatch.runtime.externals import Externals, Plan, PlanFunction

#: Gives a changed Program, and adds to the externals any Python functions that it brings in.
Rewrite: TypeAlias = "Callable[[Program, Externals], Program]"


class Function(_native.Function):
    """Runs the Program that `plan(arguments)` gives, and keeps it for the calls that it serves.

    `function(*arguments)` returns a list of outputs that belong to the caller. Any number of
    threads may call at once. `threads` is how many one kernel may use; 0 means all that the
    process has. `guard_bytes` is for tests: it poisons memory, and fails a kernel that writes
    outside its buffers.
    """

    def __init__(self, plan: PlanFunction, threads: int = 0, *, guard_bytes: bool = False) -> None:
        if threads < 0:
            raise InputError(f"the number of threads is {threads}; it must be 0 or more")
        self.plan = plan
        self.threads = min(threads, MAX_THREADS) or default_threads()
        self.guard_bytes = guard_bytes
        self._planning = ForkSafeLock()
        self._variants: dict[Hashable, Function] = {}

    @property
    def linked(self) -> list[tuple[Plan, Sequence[Function]]]:
        """The cached plans, the most recently used first, each with its continuations."""
        return [(each.image.plan, each.image.continuations) for each in self._executables]

    @property
    def programs(self) -> tuple[Program, ...]:
        return tuple(plan.program for plan, _ in self.linked)

    def add(self, plan: Plan, continuations: Sequence[Function] = ()) -> _native.Executable:
        """Links and caches a plan. Unless they are given, its continuations start empty."""
        from ms_dispatch.runtime.linker import link

        continuations = continuations or [*map(self.nest, plan.externals.continuations)]
        executable = _native.Executable(link(plan, continuations, self.threads, self.guard_bytes))
        self._insert(executable)
        return executable

    def nest(self, plan: PlanFunction) -> Function:
        """Another Function with this one's settings, which never plans while this one does."""
        nested = Function(plan, self.threads, guard_bytes=self.guard_bytes)
        nested._planning = self._planning
        return nested

    def variant(self, key: Hashable, rewrite: Rewrite, *, calls_too: bool) -> Function:
        """A Function that runs this one's Programs as `rewrite` changes them, without replanning.

        The rewrite also reaches what deferred tasks lead to, and with `calls_too` what calling
        tasks do. Asking again with the same key gives the same Function.
        """
        plan = functools.partial(self._rewritten, rewrite, rewrite if calls_too else None)
        return self._variants.setdefault(key, self.nest(plan))

    def adapted(
        self,
        key: Hashable,
        original: Callable[[Sequence[object]], Sequence[object]],
        first: Rewrite,
        later: Rewrite,
    ) -> Function:
        """A variant with other arguments, which `original` turns into this Function's.

        `first` changes the Programs that a run starts with, and `later` those of deferred tasks.
        """

        def plan(arguments: Sequence[object]) -> Plan:
            return self._rewritten(later, None, original(arguments), first)

        return self._variants.setdefault(key, self.nest(plan))

    def serves(self, arguments: Sequence[object]) -> bool:
        """Whether it has a Program for these arguments already."""
        return self._find(arguments) is not None

    def program_for(self, arguments: Sequence[object]) -> Program:
        """The Program that serves these arguments, which is planned if need be."""
        return self._miss(arguments).image.plan.program

    def _rewritten(
        self,
        rewrite: Rewrite | None,
        of_calls: Rewrite | None,
        arguments: Sequence[object],
        instead: Rewrite | None = None,
    ) -> Plan:
        from dataclasses import replace

        from ms_dispatch.program import Call
        from ms_dispatch.runtime.externals import Plan

        image = self._miss(arguments).image
        program, externals = image.plan
        called = {x.action.continuation for x in program.tasks if isinstance(x.action, Call)}
        continuations = [
            functools.partial(each._rewritten, of_calls if index in called else rewrite, of_calls)
            for index, each in enumerate(image.continuations)
        ]
        functions = dict(externals.functions)
        externals = replace(externals, functions=functions, continuations=continuations)
        rewrite = instead or rewrite
        return Plan(rewrite(program, externals) if rewrite else program, externals)

    def _miss(self, arguments: Sequence[object]) -> _native.Executable:
        with self._planning():
            # Another thread may have planned for the same arguments while this one waited.
            return self._find(arguments) or self.add(self.plan(arguments))
