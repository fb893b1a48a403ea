"""The planner for a traced segment, whose Programs write in place."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ms_dispatch.errors import UnsupportedError
from ms_dispatch.graph import Dim, Expr, Graph, Symbol, Value, hint, items_of
from ms_dispatch.graph.atoms import Application
from ms_dispatch.graph.traced import APPEND, STORE, TracedSegment
from ms_dispatch.lowering.context import ProgramBuilder
from ms_dispatch.plan.planner import Planner
from ms_dispatch.plan.segment import Segment
from ms_dispatch.plan.snapshot import Snapshot
from ms_dispatch.plan.specialize import Specializer
from ms_dispatch.plan.traced.restating import restated, with_reversed_inputs
from ms_dispatch.program import ObjectSlot, Tensor
from ms_dispatch.program.coalescing import Coalescer
from ms_dispatch.program.inputs import Inputs
from ms_dispatch.runtime import Plan

_MAX_COPIED_BYTES = 64 << 10


class Declined(UnsupportedError):
    """Python would be quicker for this call."""


class TracedPlanner(Planner):
    """Its Programs are for a `Transaction`: after the segment's inputs they take a journal.

    They take the transposes of the inputs at the positions `transposed`.
    """

    def __init__(
        self, segment: TracedSegment, snapshot: Snapshot, transposed: Sequence[int] = ()
    ) -> None:
        graph = restated(segment)
        graph = with_reversed_inputs(graph, {graph.inputs[at] for at in transposed})
        graph = replace(graph, inputs=[*graph.inputs, Value("journal")])
        super().__init__(graph, snapshot, lazy_branches=False)
        self._updates, self._sizes = segment.updates, _scalars_in_sizes(segment)
        #: Set once a call has been left to Python.
        self.why_declined = ""
        #: Set once a Program would copy all of a large argument, to write a part of it.
        self.copies_an_argument = False
        stores = (node for node in graph.walk() if node.op in (STORE, "ScatterND"))
        written = {node.inputs[0] for node in stores}
        self._partly_written = {at for at, value in enumerate(graph.inputs) if value in written}
        bodies = (node.attributes["body"] for node in graph.walk() if node.op == "Loop")
        self._in_loops = {node for body in bodies for node in body.walk()}
        #: Those of the first Program of a run, while it is planned.
        self._arguments: weakref.WeakSet[Inputs] = weakref.WeakSet()

    def _start(
        self, segment: Segment, arguments: Sequence[object], inputs: Inputs
    ) -> tuple[Specializer, list[Value]]:
        specializer, parameters = super()._start(segment, arguments, inputs)
        if segment.graph is self.graph:
            self._arguments.add(inputs)
        for value, parameter in zip(segment.graph.inputs, parameters, strict=True):
            # What follows from a symbol takes no deferred task.
            if value in self._sizes and parameter.spec is not None:
                inputs.reveal(parameter.spec)
        is_trip = not self._in_loops.isdisjoint(segment.graph.nodes)
        if is_trip and _copies_much(segment.graph, parameters):
            self.why_declined = "each trip of a loop would copy a large array"
            raise Declined(self.why_declined)
        return specializer, parameters

    def _assembled(self, builder: ProgramBuilder, outputs: Sequence[Tensor | ObjectSlot]) -> Plan:
        operands, updates = builder.inputs.operands, {}
        if builder.inputs in self._arguments:
            for output, (position, _) in self._updates.items():
                given, result = operands[position], outputs[output] if outputs else None
                if isinstance(given, Tensor):
                    updates[given.buffer] = result.buffer if isinstance(result, Tensor) else None
        coalescer = Coalescer(builder.tasks, outputs, updates)
        builder.tasks = coalescer.tasks(journal=operands[-1] if updates else None)
        outputs = [
            builder.externals.object_slot(True)
            if isinstance(output, Tensor) and output.buffer in updates
            else output
            for output in map(coalescer.renamed, outputs)
        ]
        if updates:
            for output, (position, _) in self._updates.items():
                given = operands[position]
                is_copied = not outputs or isinstance(outputs[output], Tensor)
                if is_copied and position in self._partly_written and isinstance(given, Tensor):
                    size = hint(given.size) * given.dtype.itemsize
                    self.copies_an_argument |= size > _MAX_COPIED_BYTES
        return super()._assembled(builder, outputs)


def _copies_much(trip: Graph, parameters: Sequence[Value]) -> bool:
    """A trip that is a Program of its own copies each array that it writes to."""
    written = {node.inputs[0] for node in trip.walk() if node.op in (STORE, APPEND)}
    specs = (x.spec for value, x in zip(trip.inputs, parameters, strict=True) if value in written)
    return any(spec and spec.size * spec.dtype.itemsize > _MAX_COPIED_BYTES for spec in specs)


def _scalars_in_sizes(segment: TracedSegment) -> set[Value]:
    """The integers that decide some size."""
    dims: list[Dim] = []
    for spec in segment.types.values():
        items = items_of(spec)
        dims += (*spec.shape, *(items if items is not None and spec.ndim == 1 else ()))
    sources = (segment.symbols.get(symbol) for dim in dims for symbol in _symbols_in(dim))
    return {value for value, axis in filter(None, sources) if axis is None}


def _symbols_in(dim: Dim) -> Iterator[Symbol]:
    for atom in (atom for atoms in dim.terms for atom in atoms) if isinstance(dim, Expr) else ():
        if isinstance(atom, Application):
            yield from _symbols_in(atom.left)
            yield from _symbols_in(atom.right)
        elif isinstance(atom, Symbol):
            yield atom
