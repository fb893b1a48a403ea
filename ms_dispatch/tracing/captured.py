"""A captured function: traces on demand, and runs the Programs that result."""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ms_dispatch import dispatch, runtime
from ms_dispatch.errors import CaptureError
from ms_dispatch.graph import Graph, Value
from ms_dispatch.plan import Planner, Snapshot
from ms_dispatch.plan.report import Report, report_of
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.program.inputs import Inputs

# Importing these fills the table of traced functions.
from ms_dispatch.tracing import calls, derived, reductions, ufuncs  # noqa: F401
from ms_dispatch.tracing.sizes import Size
from ms_dispatch.tracing.surroundings import swapped
from ms_dispatch.tracing.trace import Interruption, Trace, active, refuse
from ms_dispatch.tracing.tracer import Memory, Tracer, lift, tracers_in
from ms_dispatch.tracing.trees import ARRAY, SCALAR, Branch, Fixed, Leaf, Tree, flatten, real_array

#: How many sets of non-array arguments a function keeps Programs for.
_MAX_SIGNATURES = 128
_INTEGER = Leaf(int)


@dataclass(eq=False, slots=True)
class Ending:
    """What a Program's outputs are: the function's result, or the arguments of `call`."""

    tree: Tree
    call: Callable[..., Any] | None
    #: What runs after the call, by the structure of its result.
    following: dict[Tree, TracedSegment] = field(default_factory=dict)


class TracedSegment:
    """A function from its start to its end, or to the next call that must run by itself.

    Its inputs are the arrays among the arguments, and then among the results of earlier calls.
    """

    def __init__(self, function: Callable[..., Any], trees: tuple[Tree, ...]) -> None:
        self.function, self.trees = function, trees
        self.run = runtime.Function(self._plan)

    def after(self, ending: Ending, tree: Tree) -> TracedSegment:
        if tree not in ending.following:
            if len(ending.following) >= _MAX_SIGNATURES:
                ending.following.clear()
            ending.following[tree] = TracedSegment(self.function, (*self.trees, tree))
        return ending.following[tree]

    def _plan(self, arrays: Sequence[Any]) -> runtime.Plan:
        planner, inputs = Planner(Graph([], [], []), Snapshot()), Inputs()
        trace = Trace(Specializer(planner.picker, inputs))
        parameters = [Value(f"x{at}", inputs.add(x, f"x{at}")) for at, x in enumerate(arrays)]
        for parameter, array in zip(parameters, arrays, strict=True):
            if parameter.spec is None:
                raise CaptureError(f"arrays of {array.dtype} cannot be captured")
        outputs: list[Value] = []
        with trace.running():
            call, result = self._trace(trace, parameters)
            tree = flatten(result, _traced_array, outputs)
            _refuse_hidden_arrays(tree)
        trace.builder.settle(parameters)
        plan = planner.finish(trace.builder, parameters, outputs)
        plan.program.outputs += (plan.externals.object_slot(Ending(tree, call)),)
        return plan

    def _trace(self, trace: Trace, parameters: Sequence[Value]) -> tuple[Any, Any]:
        """The call that interrupted the function and its arguments, or None and the result."""
        outcome: tuple[Any, Any]
        values = iter(parameters)
        own, *answered = self.trees
        arguments, keywords = own.build(Tracer(x, Memory(is_argument=True)) for x in values)
        trace.answers = [tree.build(map(Tracer, values)) for tree in answered]
        given = tracers_in((arguments, keywords))
        with swapped(self.function, arguments, keywords):
            try:
                outcome = None, self.function(*arguments, **keywords)
            except Interruption as interruption:
                outcome = interruption.function, interruption.arguments
        if [*map(id, tracers_in((arguments, keywords)))] != [*map(id, given)]:
            refuse("a captured function must not change a list or dict among its arguments")
        return outcome


def _traced_array(candidate: Any) -> tuple[Value, Leaf] | None:
    if isinstance(candidate, Size):
        return lift(candidate).value, _INTEGER
    if isinstance(candidate, (Tracer, np.ndarray)):
        is_scalar = isinstance(candidate, Tracer) and candidate.is_scalar
        return lift(candidate).value, SCALAR if is_scalar else ARRAY
    return None


def _refuse_hidden_arrays(tree: Tree) -> None:
    """Any other object might hold traced arrays, which no later call would replace."""
    if isinstance(tree, Branch):
        for child in tree.children:
            _refuse_hidden_arrays(child)
    elif isinstance(tree, Fixed):
        plain = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, type, enum.Enum)
        if not isinstance(tree.content, plain):
            kind = type(tree.content).__name__
            refuse(f"a {kind} cannot be a result; use arrays in tuples, lists and dicts")


class Captured:
    """Behaves like the function that it wraps. See `capture`."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._legs: dict[Hashable, TracedSegment] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        leg = None
        if not keywords:
            for argument in arguments:
                if type(argument) is not np.ndarray:
                    break
            else:
                leg = self._legs.get((len(arguments), dispatch.current_places()))
        if leg is not None and active() is None:
            outputs = leg.run(*arguments)
            ending = outputs.pop()
            if ending.call is None:
                return outputs[0] if ending.tree is ARRAY else ending.tree.build(iter(outputs))
            return self._finish(leg, list(arguments), outputs, ending)
        if active() is not None:
            return self._function(*arguments, **keywords)
        leg, arrays = self._first_leg(arguments, keywords)
        *outputs, ending = leg.run(*arrays)
        return self._finish(leg, arrays, outputs, ending)

    def explain(self, /, *arguments: Any, **keywords: Any) -> Report:
        """The tasks of the latest trace. Arguments, if given, are run first."""
        if arguments or keywords:
            self(*arguments, **keywords)
            leg, _ = self._first_leg(arguments, keywords)
        elif self._legs:
            leg = next(reversed(self._legs.values()))
        else:
            raise CaptureError(
                "there is nothing to explain yet: call the function, or pass arguments"
            )
        return report_of(leg.run)

    def _first_leg(self, arguments: Any, keywords: Any) -> tuple[TracedSegment, list[Any]]:
        arrays: list[Any] = []
        tree = flatten((arguments, keywords), real_array, arrays)
        only_arrays = not keywords and all(isinstance(x, np.ndarray) for x in arguments)
        key = (len(arguments) if only_arrays else tree, dispatch.current_places())
        leg = self._legs.get(key)
        if leg is None:
            if len(self._legs) >= _MAX_SIGNATURES:
                self._legs.clear()
            leg = self._legs[key] = TracedSegment(self._function, (tree,))
        return leg, arrays

    def _finish(
        self, leg: TracedSegment, arrays: list[Any], outputs: list[Any], ending: Ending
    ) -> Any:
        while ending.call is not None:
            arguments, keywords = ending.tree.build(iter(outputs))
            leg = leg.after(
                ending, flatten(ending.call(*arguments, **keywords), real_array, arrays)
            )
            *outputs, ending = leg.run(*arrays)
        return ending.tree.build(iter(outputs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """As a decorator it has taken its function's name, and is found by that."""
        holder: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            holder = getattr(holder, name, None)
        return self.__qualname__ if holder is self else (capture, (self._function,))

    def __repr__(self) -> str:
        return f"<captured {self._function!r}>"


def capture(function: Callable[..., Any]) -> Captured:
    """Turns a function of NumPy arrays into fused native tasks, with the same results.

    It is traced on the first call, and again for other dtypes, ranks or non-array arguments.
    Arrays that it closes over are weights, copied when traced. Branching on an array's value,
    writing to an argument or an unknown NumPy call raises an error that names the line.
    """
    if not callable(function):
        raise CaptureError(f"capture takes a function, not {type(function).__name__}")
    return Captured(function)
