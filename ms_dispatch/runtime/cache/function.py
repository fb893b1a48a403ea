"""A Function that looks in the cache before it plans, and adds to it afterwards."""

from __future__ import annotations

import functools
import marshal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ms_dispatch.cache_folder import Unusable
from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import Error, UnsupportedError
from ms_dispatch.native._native import Executable
from ms_dispatch.native.tables import address_in_build
from ms_dispatch.runtime.cache.entry import Entry, Route, StoredPlan
from ms_dispatch.runtime.function import Function

if TYPE_CHECKING:
    from ms_dispatch.graph import Array
    from ms_dispatch.program import PythonCall
    from ms_dispatch.runtime.externals import Plan, PlanFunction
    from ms_dispatch.runtime.reporter import Reporter

FOUND = "the plan came from the cache"
#: So many plans are loaded at once, and the others when none of those serves a call.
_LOADED_AT_ONCE = 4


class CachedFunction(Function):
    """Its plans lie in `entry` under `route`; with no route they are not kept.

    `draft` plans for made-up inputs. If the arguments are `private`, a plan that has read any of
    their elements is never written.
    """

    def __init__(
        self,
        plan: PlanFunction,
        threads: int,
        entry: Entry,
        route: Route | None,
        draft: Callable[[], Plan | None] = lambda: None,
        private: bool = False,
    ) -> None:
        super().__init__(plan, threads)
        self._entry, self._route, self._draft, self._is_private = entry, route, draft, private
        self._waiting = entry.plans_at(route) if route else []
        #: By the id of each executable, where it came from.
        self._notes: dict[int, str] = {}

    def load_first(self) -> None:
        """The oldest plan ends up in front, and so serves what it did when it was made."""
        first, self._waiting = self._waiting[:_LOADED_AT_ONCE], self._waiting[_LOADED_AT_ONCE:]
        for stored in reversed(first):
            self._load(stored)

    def find(self, arguments: Sequence[object]) -> Executable | None:
        """What serves these arguments without planning."""
        with self._planning():
            while not (found := self._find(arguments)) and self._waiting:
                self._load(self._waiting.pop(0))
            return found

    def keep(self, plan: Plan, arguments: Sequence[object] | None = None) -> Executable:
        """Links a plan that was made for these arguments, or else a draft, and writes it."""
        continuations = [self._nested(each, None) for each in plan.externals.continuations]
        executable = self.add(plan, continuations)
        self._notes[id(executable)] = note = f"planned here, as {self._entry.why_missing}"
        try:
            name = self._write(executable, arguments)
        except (Unusable, UnsupportedError, OSError, MemoryError) as error:
            outcome = f"it was not kept: {error}"
        else:
            outcome = "it has been kept"
            for index, each in enumerate(continuations):
                each._route = name, index
        self._notes[id(executable)] = f"{note}; {outcome}"
        return executable

    def notes(self) -> list[str]:
        """Where the plan that ran last came from, and those that it went on to."""
        notes, functions = [], [self]
        with self._planning():
            for function in functions:
                for latest in function._executables[:1]:
                    notes.append(function._notes[id(latest)])
                    functions += latest.image.continuations
        return list(dict.fromkeys(notes))

    def _miss(self, arguments: Sequence[object]) -> Executable:
        with self._planning():
            return self.find(arguments) or self.keep(self.plan(arguments), arguments)

    def _nested(self, plan: PlanFunction, route: Route | None) -> CachedFunction:
        nested = CachedFunction(plan, self.threads, self._entry, route, private=self._is_private)
        nested._planning = self._planning
        return nested

    def _write(self, executable: Executable, arguments: Sequence[object] | None) -> str:
        from ms_dispatch.runtime.cache.flattening import flatten

        if self._route is None:
            raise Unusable("the part before it was not")
        if self._entry.refusal:
            raise Unusable(self._entry.refusal)
        bindings = executable.image.plan.program.bindings
        if self._is_private and any(each.element is not None for each in bindings):
            raise Unusable("it may hold the elements of an initializer that was fed")
        stored, weights = flatten(executable.image, self._route, arguments)
        try:
            self._entry.write(stored, weights)
        except (Unusable, OSError) as error:
            # Trying again would only slow each later plan.
            self._entry.refusal = str(error)
            raise
        return str(stored["name"])

    def _load(self, stored: StoredPlan) -> None:
        again = _Replanning(stored, self._entry, self.plan, self._draft)
        continuations = [
            self._nested(functools.partial(again.go_on, index), (stored["name"], index))
            for index in range(stored["continuations"])
        ]
        image = _StoredImage(stored, self._entry, continuations, self.threads)
        # A library that it calls may have gone, and it is then planned anew.
        with suppress(Error, OSError):
            if stored["tables"]:
                self._insert(executable := Executable(image.with_tables()))
            else:
                executable = self.add(image.plan, continuations)
            self._notes[id(executable)] = FOUND


class _Replanning:
    """Only making a plan yields the planners of its continuations, so their first miss does."""

    def __init__(
        self, stored: StoredPlan, entry: Entry, plan: PlanFunction, draft: Callable[[], Plan | None]
    ) -> None:
        self._stored, self._entry, self._plan, self._draft = stored, entry, plan, draft

    def go_on(self, index: int, arguments: Sequence[object]) -> Plan:
        return self._planners[index](arguments)

    @cached_property
    def _planners(self) -> Sequence[PlanFunction]:
        from ms_dispatch.runtime.cache.flattening import handovers

        example = self._stored["example"]
        plan = self._draft() if example is None else self._plan([*map(_argument, example)])
        if plan is None or handovers(plan.program) != self._stored["handovers"]:
            self._entry.remove()
            raise Error("a cached plan could not be made again, and is gone: load the model anew")
        return plan.externals.continuations


def _argument(example: tuple[str, tuple[int, ...], bytes] | None) -> Array | None:
    if example is None:
        return None
    dtype, shape, elements = example
    if elements:
        return np.frombuffer(elements, _dtype(dtype)).reshape(shape)
    return np.broadcast_to(np.zeros((), _dtype(dtype)), shape)


class _Decoded:
    """The Program of a stored plan, which only explaining, profiling, streams and errors need."""

    def __init__(self, stored: StoredPlan, weights: Sequence[Array]) -> None:
        self._stored, self._weights = stored, weights

    @cached_property
    def plan(self) -> Plan:
        from ms_dispatch.runtime.cache.flattening import restore

        return restore(self._stored, self._weights)

    @cached_property
    def _reporter(self) -> Reporter:
        from ms_dispatch.runtime.reporter import Reporter

        return Reporter(self.plan.program.tasks)

    def object_kernel(self, step: int, binding: bytes) -> object:
        from ms_dispatch.runtime.cache import bindings

        return bindings.restored(binding, functools.partial(self._callee, step))

    def _callee(self, step: int) -> object:
        from ms_dispatch.runtime.callees import python_callee

        program, externals = self.plan
        return python_callee(cast("PythonCall", program.tasks[step].action), externals)

    def __getattr__(self, name: str) -> Any:
        """It stands in for the Program's Reporter."""
        return getattr(self._reporter, name)


class _StoredImage:
    """Stands in for the linker's Image."""

    guard_bytes = False

    def __init__(
        self, stored: StoredPlan, entry: Entry, continuations: Sequence[Function], threads: int
    ) -> None:
        self._tables, self.continuations, self.threads = stored["tables"], continuations, threads
        self._weights = [
            np.frombuffer(entry.weights[digest], _dtype(dtype)).reshape(shape)
            for digest, dtype, shape, *_ in stored["weights"]
        ]
        self.reporter = _Decoded(stored, self._weights)

    @property
    def plan(self) -> Plan:
        return self.reporter.plan

    def with_tables(self) -> _StoredImage:
        makers: dict[str, Callable[..., object]] = {
            "plain": lambda value: value,
            "dtype": _dtype,
            "weight": self._weights.__getitem__,
            "continuation": self.continuations.__getitem__,
            "kernel": address_in_build,
            "objects": self.reporter.object_kernel,
            "no attributes": lambda: list,
        }
        recipes, plain, tables = marshal.loads(self._tables)
        made = [makers[kind](*parts) for kind, *parts in recipes].__getitem__
        vars(self).update(plain)
        for name, columns in tables.items():
            cells = [map(made, each) if has_recipes else each for has_recipes, each in columns]
            setattr(self, name, list(zip(*cells, strict=True)))
        return self


def _dtype(name: str) -> np.dtype[Any]:
    with suppress(TypeError):
        return np.dtype(name)
    from ms_dispatch.dispatch.places import dtype_of

    return dtype_of(name)
