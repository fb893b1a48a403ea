"""Restates a traced segment as a graph that the planner runs rightly and quickly."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ms_dispatch import operators
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Graph, Node, Value, constant_spec
from ms_dispatch.graph.traced import LOAD, SLIDE, STORE, TracedSegment
from ms_dispatch.plan.traced.appends import add_node, gather_appends

_SIZES, _STORES = ("Shape", "Size"), (STORE, "ScatterND")
_VIEWS = (LOAD, SLIDE, "Expand", "Identity", "Transpose", *RESHAPES)


def restated(segment: TracedSegment) -> Graph:
    """It has the segment's inputs and outputs. Where that has no output, it has one."""
    outputs = segment.graph.outputs or [_token()]
    return _Restater(segment).restate(replace(segment.graph, outputs=outputs), 0)


def with_reversed_inputs(graph: Graph, chosen: Collection[Value]) -> Graph:
    """The same, but that it takes the transposes of those inputs."""
    inputs, nodes = list(graph.inputs), list[Node]()
    for at, value in enumerate(graph.inputs):
        if value in chosen:
            declared = value.declared
            declared = declared and replace(declared, shape=declared.shape and declared.shape[::-1])
            inputs[at] = Value(value.name, declared=declared)
            add_node(nodes, "Transpose", inputs[at])
            nodes[-1].outputs = [value]
    return replace(graph, inputs=inputs, nodes=[*nodes, *graph.nodes])


def _token() -> Value:
    return Value(spec=constant_spec(np.array(True)))


class _Restater:
    def __init__(self, segment: TracedSegment) -> None:
        self._segment = segment
        self._checks = set(segment.checks)

    def restate(self, graph: Graph, waiting: int) -> Graph:
        """A copy, whose output at `waiting` waits for the checks."""
        copied = _loads_to_copy(graph)
        nodes: list[Node] = []
        for source in graph.nodes:
            node = replace(source, inputs=[*source.inputs], outputs=[*source.outputs])
            node.attributes = source.attributes | ({"copy": 1} if source in copied else {})
            if source in self._checks:
                self._checks.add(node)
            nodes += self._control(node) if node.subgraphs() else [node]
        outputs, unread = list(graph.outputs), self._unread_checks(nodes, graph.outputs)
        if unread:
            outputs[waiting] = add_node(nodes, "ms_dispatch::After", outputs[waiting], *unread)
        return Graph(list(graph.inputs), outputs, nodes, list(graph.captures))

    def _control(self, node: Node) -> list[Node]:
        is_loop = node.op == "Loop"
        graphs = {name: x for name, x in node.attributes.items() if isinstance(x, Graph)}
        if any(not self._checks.isdisjoint(graph.walk()) for graph in graphs.values()):
            self._checks.add(node)
        # One more result, which the checks can be tied to whatever becomes of the others.
        if node in self._checks:
            token = _token()
            node.outputs.append(Value())
            node.inputs += [token] if is_loop else []
            for name, graph in graphs.items():
                own = Value() if is_loop else token
                inputs = [*graph.inputs, own] if is_loop else []
                graphs[name] = replace(graph, inputs=inputs, outputs=[*graph.outputs, own])
        node.attributes |= {name: self.restate(graph, -1) for name, graph in graphs.items()}
        return gather_appends(node, self._segment.types) if is_loop else [node]

    def _unread_checks(self, nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Value]:
        """A result of each check that would be dead once all sizes are known."""
        needed, unread = set(outputs), []
        for node in reversed(nodes):
            is_needed = not needed.isdisjoint(node.outputs)
            # A branch whose condition is known is inlined, and its results go their own ways.
            if node in self._checks and (node.op == "If" or not is_needed):
                unread.append([*node.writes()][-1])
            if (is_needed or node in self._checks) and node.op not in _SIZES:
                needed.update(node.reads())
        return unread[::-1]


def _loads_to_copy(graph: Graph) -> set[Node]:
    """Those which, as views, would make a later write to their array copy all of it."""
    views: dict[Value, set[Node]] = {}
    overwritten: set[Value | None] = set()
    computed: set[Value] = set()
    copied: set[Node] = set()

    def loads_behind(values: Iterable[Value]) -> set[Node]:
        loads = {load for value in values for load in views.get(value, ())}
        copied.update(load for load in loads if load.inputs[0] in overwritten)
        return loads

    for node in graph.nodes:
        if node.op in _STORES:
            # A formula is computed before the store that reads it, but a view is read during it.
            loads_behind(computed.intersection(node.reads()))
            overwritten.add(node.inputs[0])
            loads_behind(set(node.reads()) - computed)
            continue
        if node.subgraphs():
            overwritten.update(node.inputs[2:])
            inner = (each for body in node.subgraphs() for each in body.walk())
            overwritten.update(each.inputs[0] for each in inner if each.op in _STORES)
        loads = loads_behind(node.reads())
        definition = operators.load(node.op)
        # Fusion may put off a formula until its result is read.
        if definition and definition.formula:
            computed.update(node.writes())
        elif node.op not in _VIEWS:
            continue
        views.update(dict.fromkeys(node.writes(), loads | {node} if node.op == LOAD else loads))
    loads_behind(graph.outputs)
    return copied
