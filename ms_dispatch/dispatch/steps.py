"""Kernels and their predicates, adapted to the arguments of one kind of call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ms_dispatch.dispatch import matching, ranking
from ms_dispatch.dispatch._core import Dispatcher
from ms_dispatch.dispatch.out import with_out
from ms_dispatch.dispatch.signatures import Arguments, Function, Keywords, Parameters, Slot
from ms_dispatch.dispatch.traits import as_ndarray

if TYPE_CHECKING:
    from ms_dispatch.dispatch.entries import KernelEntry, OpEntry


class Step(NamedTuple):
    """Run `call` if `when` is None or true of the arguments."""

    when: Function | None
    call: Function
    kernel: KernelEntry | None = None


class Cheapest:
    """Runs the first of some kernels whose `when` allows it, in the order of their costs."""

    def __init__(self, matches: Sequence[matching.Match], steps: Sequence[Step]) -> None:
        """There is a step for each match, and last comes one for a miss."""
        self._steps = {step.kernel: step for step in steps}
        self._groups = list(ranking.cost_groups(matches))
        asked = (match.kernel for match in matches if match.kernel.when or match.kernel.cost)
        self.depends_on_shapes = not all(kernel.declared.reads_only_weights for kernel in asked)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.step(arguments, keywords).call(*arguments, **keywords)

    def step(self, arguments: Arguments, keywords: Keywords) -> Step:
        attributes = {name: value for name, value in keywords.items() if name != "out"}
        for match in ranking.by_cost(self._groups, arguments, attributes):
            step = self._steps[match.kernel]
            if step.when is None or step.when(*arguments, **keywords):
                return step
        return self._steps[None]


def step_for(kernel: KernelEntry, arguments: Arguments, keywords: Keywords) -> Step:
    """The kernel and its predicate, as functions of calls that look like this one."""
    op = kernel.op
    has_out = op.builtin and "out" in keywords
    attributes = {k: v for k, v in keywords.items() if not (has_out and k == "out")}
    arrays = matching.arrays_of(op, arguments, attributes)
    viewed = [slot for slot, traits in arrays.items() if matching.needs_view(kernel, slot, traits)]
    call, when = kernel.callable, kernel.when
    if isinstance(call, Dispatcher):
        call = _in_a_frame(call)
    if not kernel.builtin and not isinstance(kernel.function, type):
        call = with_defaults(call, op, kernel.parameters, len(arguments), attributes)
    if when is not None and not kernel.builtin:
        when = with_defaults(when, op, kernel.when_parameters, len(arguments), attributes)
    if has_out:
        call = with_out(call, kernel, arrays, keywords["out"])
        when = when and _without_out(when)
    if viewed:
        call, when = _on_ndarrays(call, viewed), when and _on_ndarrays(when, viewed)
    return Step(when, call, kernel)


def with_defaults(
    function: Function, op: OpEntry, callee: Parameters, count: int, attributes: Keywords
) -> Function:
    """`function`, given those of the op's defaults that it needs and such a call leaves out."""
    padding, named = op.parameters.defaults_needed_by(callee, count, attributes)
    if padding:
        return lambda *arguments, **keywords: function(*arguments, *padding, **named | keywords)
    return functools.partial(function, **named) if named else function


def _in_a_frame(function: Function) -> Function:
    """Ops that are each other's kernels then end in a RecursionError, not a stack overflow."""
    return lambda *arguments, **keywords: function(*arguments, **keywords)


def _without_out(when: Function) -> Function:
    return lambda *arguments, out, **attributes: when(*arguments, **attributes)


def both(first: Function, second: Function | None) -> Function:
    if second is None:
        return first
    return lambda *arguments, **named: first(*arguments, **named) and second(*arguments, **named)


def _on_ndarrays(function: Function, slots: Sequence[Slot]) -> Function:
    def call(*arguments: Any, **keywords: Any) -> Any:
        viewed = list(arguments)
        for slot in slots:
            if isinstance(slot, int):
                viewed[slot] = as_ndarray(viewed[slot])
            else:
                keywords[slot] = as_ndarray(keywords[slot])
        return function(*viewed, **keywords)

    return call
