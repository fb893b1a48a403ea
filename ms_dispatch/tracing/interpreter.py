"""Interprets one call of a function, and gives the Variant that serves calls like it."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ms_dispatch.dispatch.scope import current_scope
from ms_dispatch.graph import Declaration, Expr
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.traced import Coverage, TracedSegment, Update

# The first three fill the tables by which calls and statements are interpreted.
from ms_dispatch.tracing import builtin_functions, library, statements, writes  # noqa: F401
from ms_dispatch.tracing._entry import Code, Variant
from ms_dispatch.tracing.calls import call_with
from ms_dispatch.tracing.effects import Effects, Reference
from ms_dispatch.tracing.execution import Runner
from ms_dispatch.tracing.history import History
from ms_dispatch.tracing.memory import UNSURE, UNSURE_OF_RESULT, Memory
from ms_dispatch.tracing.outside import Input, Outside
from ms_dispatch.tracing.pruning import pruned
from ms_dispatch.tracing.refusals import Location, Refusal
from ms_dispatch.tracing.splitting import Split
from ms_dispatch.tracing.strides import UNKNOWN_ORDER
from ms_dispatch.tracing.trace import Scope, Trace

_COPYING = (Code.NUMBERS, Code.LISTED)
#: The refusals that may end once each loop is taken to make a trip.
_DOUBTS = (UNSURE, UNSURE_OF_RESULT, UNKNOWN_ORDER)


@dataclass(eq=False)
class Notes:
    """What is known of a Variant besides how to run it."""

    segment: TracedSegment | None = None
    #: Why it is not compiled.
    refusal: Refusal | None = None
    #: Whether that is an exception, which the plain function probably raises too.
    is_error: bool = False
    has_speculated: bool = False
    #: The errors in branches that it expects not to take.
    doubts: list[Refusal] = field(default_factory=list)
    #: How many runs have failed though the plain function raised nothing.
    failures: int = 0
    #: Where it runs as Python: what takes its place, if some of it can be compiled.
    split: Split | None = None
    #: A Variant with its guards, up to the first that goes through all of a list.
    gate: Variant | None = None
    #: Whether each call copies a whole list, or an array that is strided or written under a mask.
    copies_much: bool = False
    #: The lines of the nodes that may fail, by their names.
    checked: dict[str, Location] = field(default_factory=dict)

    @property
    def is_worthwhile(self) -> bool:
        """Whether it has a loop or computes with arrays. Python is as quick at anything else."""
        segment = self.segment
        if segment is None or segment.has_loop:
            return segment is not None
        values = (value for node in segment.graph.walk() for value in node.writes())
        return any(segment.types[value].ndim for value in values)

    def blame(self, failure: Exception) -> Location:
        """The line that a failed run names, or else the last one that may fail."""
        named = (at for name, at in self.checked.items() if f"'{name}'" in str(failure))
        return next(named, [*self.checked.values()][-1])


def interpret(
    function: Callable[..., Any],
    arguments: tuple[object, ...],
    keywords: dict[str, object],
    history: History,
    start: Location,
) -> Variant:
    """Where its notes hold a refusal, the Variant only has the guards that led to that."""
    history.start_compilation()
    while True:
        trace, outside = Trace(start, history), Outside(history)
        try:
            with trace.running(), outside.reading(), np.errstate(all="ignore"):
                callee = outside.fixed(function)
                result = call_with(callee, *outside.arguments(arguments, keywords))
                if not writes.expect_written_numbers_to_change(outside):
                    return _compiled(trace, outside, result)
            continue
        except Refusal as refusal:
            if refusal.reason in _DOUBTS and not history.expects_trips:
                history.expects_trips = True
                continue
            notes = Notes(refusal=refusal)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            notes = Notes(refusal=Refusal(reason, trace.location), is_error=True)
            notes.refusal.__cause__ = error  # type: ignore[union-attr]
        if isinstance(function, types.FunctionType):
            # A split of the function would have these for its own.
            guards = outside.guards
            for name in ("__defaults__", "__kwdefaults__"):
                found = guards.find(Code.ATTRIBUTE, guards.constant(function), name)
                guards.check(Code.IS, found, getattr(function, name))
        variant = Variant(outside.guards.registers, outside.guards.steps)
        variant.notes = notes
        return variant


def _compiled(trace: Trace, outside: Outside, result: object) -> Variant:
    effects, guards = Effects.of(result), outside.guards
    written = [x for x in outside.inputs if x.form and _memory(x).value is not x.value]
    outputs = [*effects.output_values, *(_memory(each).value for each in written)]
    if not outputs and trace.checks:
        # Only its checks matter, but a graph must give something.
        outputs = [trace.constant(True)]
    for each in written:
        writes.allow_writes(outside, each)
    writes.keep_apart(outside, effects.written)

    graph = pruned(trace, [x.value for x in outside.inputs], outputs + [x.value for x in written])
    graph.outputs = outputs
    inputs = [x for x in outside.inputs if x.value in graph.inputs]
    for at, each in enumerate(inputs):
        spec = trace.types[each.value]
        spec.shape = tuple(map(simplify, spec.shape))
        shape = tuple(str(dim) if isinstance(dim, Expr) else dim for dim in spec.shape)
        each.value.name, each.value.declared = f"x{at}", Declaration("", spec.dtype, shape)
    first = len(effects.output_values)
    updates = {
        output: Update(inputs.index(each), _memory(each).coverage)
        for output, each in enumerate(written, first)
    }
    checks = {node for node in graph.walk() if node in trace.checks}
    segment = TracedSegment(graph, trace.types, trace.symbols, updates, checks)
    runner = None
    if outputs or graph.nodes:
        scope = guards.find(Code.RESULT, guards.constant(current_scope))
        guards.check(Code.IS, scope, current_scope())
        runner = Runner(segment)

    starts = {"register": 0, "output": len(guards.registers)}
    starts["step"] = starts["output"] + len(outputs)

    def register(reference: Reference) -> int:
        return starts[reference[0]] + reference[1]

    variant = Variant(
        guards.registers,
        guards.steps,
        [(x.source.register, None if x.form else trace.types[x.value].dtype) for x in inputs],
        runner,
        [(function, [*map(register, given)]) for function, given in effects.steps],
        register(effects.result),
    )
    variant.has_statistics = trace.has_statistics
    checked = {node.name: trace.locations[node] for node in graph.walk() if node in checks}
    variant.notes = Notes(segment, has_speculated=trace.has_speculated, doubts=trace.doubts)
    variant.notes.checked = checked or {"": trace.location._replace(node=None)}
    cheap = [*itertools.takewhile(lambda x: x.code not in _COPYING, guards.steps)]
    is_strided = any(x.array is not None and not x.array.is_dense for x in written)
    variant.notes.gate = Variant(guards.registers, cheap)
    is_masked = any(update.coverage is Coverage.MASKED for update in updates.values())
    variant.notes.copies_much = is_strided or is_masked or len(cheap) < len(guards.steps)
    # The segment's dims keep the trace alive, which must not keep this call's arguments.
    trace.pins, trace.scope = {}, Scope(None)
    return variant


def _memory(array: Input) -> Memory:
    assert array.array is not None
    return array.array.memory
