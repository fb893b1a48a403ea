"""A captured function as a graph that needs no process round it, for an export.

Its arguments are the inputs, what it only reads is constant, and what it writes is state.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ms_dispatch.errors import ExportError
from ms_dispatch.graph import Array, Declaration, Node, NodeOrigin, Value, constant_spec
from ms_dispatch.graph.traced import FrozenFunction, TracedSegment
from ms_dispatch.plan.traced.pairs import as_pairs, without_complex
from ms_dispatch.plan.traced.restating import restated
from ms_dispatch.plan.traced.rotations import with_rotations_gathered
from ms_dispatch.tracing import lists
from ms_dispatch.tracing.calls import call_with
from ms_dispatch.tracing.history import History
from ms_dispatch.tracing.objects import DictObject, Fields, ListObject, content_of
from ms_dispatch.tracing.pruning import pruned
from ms_dispatch.tracing.refusals import Location, Refusal
from ms_dispatch.tracing.state import Findings, FrozenOutside, as_value
from ms_dispatch.tracing.trace import Trace, refuse

#: Each pass finds more of the state, or a wider type for some of it.
_MAX_PASSES = 32


def freeze(
    function: Callable[..., Any], example: tuple[object, ...], start: Location
) -> FrozenFunction:
    """Runs and changes nothing. Raises ExportError for a line that would run as Python."""
    findings = Findings()
    for _ in range(_MAX_PASSES):
        history = History()
        trace, outside = Trace(start, history), FrozenOutside(history, findings)
        try:
            with trace.running(), outside.reading(), np.errstate(all="ignore"):
                result = call_with(outside.fixed(function), outside.parameters(example), {})
                if trace.doubts:
                    raise trace.doubts[0]
                trace.location = start
                results = [*_results(result), *outside.written_arguments()]
                if (state := outside.state()) is not None:
                    return _frozen(trace, outside, results, state)
        except Refusal as refusal:
            raise _error(refusal) from None
        except Exception as error:
            raise _error(Refusal(f"{type(error).__name__}: {error}", trace.location)) from error
    raise _error(Refusal("the types of its state keep changing", start))


def _error(refusal: Refusal) -> ExportError:
    return ExportError(f"the function cannot be exported, because of\n  {refusal.python_line}")


def _results(result: object) -> Iterator[Value]:
    """The arrays and numbers within what the function returns, in order."""
    parts: Any = result
    if isinstance(result, ListObject):
        parts = lists.parts_of(result)
        if lists.has_stack(parts):
            yield from (rows.value for rows in lists.stacked(parts).arrays)
            return
    elif isinstance(result, DictObject):
        parts = result.items().values()
    elif isinstance(result, Fields) and result.source is None:
        parts = [content_of(result.slots[name]) for name in result.written]
    elif result is None:
        return
    elif not isinstance(result, tuple):
        yield as_value(result) or refuse("it returns something other than arrays and numbers")
        return
    for part in parts:
        yield from _results(part)


def _frozen(
    trace: Trace, outside: FrozenOutside, results: list[Value], state: dict[Value, Value]
) -> FrozenFunction:
    if not results:
        refuse("it returns nothing, and writes to none of its arguments")
    graph = pruned(trace, [*outside.contents], [*results, *state.values()])
    checks = {node for node in graph.walk() if node in trace.checks}
    graph = restated(TracedSegment(graph, trace.types, trace.symbols, {}, checks))

    inputs = [*outside.arguments_read, *state]
    known = {x: array for x, array in outside.contents.items() if x not in inputs}
    types = trace.types | {x: constant_spec(array) for x, array in known.items()}
    graph = graph.substituted({x: Value(spec=types[x]) for x in known})
    graph = with_rotations_gathered(graph, types)
    graph = without_complex(replace(graph, inputs=inputs), types)

    contents: dict[str, Array] = {}
    for value, name in zip(inputs, _names("x", len(outside.arguments_read), "state"), strict=False):
        array = contents[name] = as_pairs(outside.contents[value])
        value.name, value.declared = name, Declaration("", array.dtype, array.shape)
    # A value may leave twice, or be an input too, and each end needs a name of its own.
    names = _names("y", len(results), "next_state")
    outputs = [Value(name) for _, name in zip(graph.outputs, names, strict=False)]
    for value, output in zip(graph.outputs, outputs, strict=True):
        graph.nodes.append(Node("Identity", [value], [output], origin=NodeOrigin.SYNTHETIC))
    kept = {f"next_state{at}": f"state{at}" for at in range(len(state))}
    return FrozenFunction(replace(graph, outputs=outputs), kept, contents)


def _names(first: str, count: int, then: str) -> Iterator[str]:
    yield from (f"{first}{at}" for at in range(count))
    yield from (f"{then}{at}" for at in itertools.count())
