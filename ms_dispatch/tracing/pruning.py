"""Drops the nodes, carried values and inputs that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ms_dispatch.graph import Graph, Node, Value
from ms_dispatch.tracing.guesses import symbols_in
from ms_dispatch.tracing.trace import Trace

#: A Loop's inputs, and its body's, that come before the carried ones.
_LOOP_HEAD = 2


def pruned(trace: Trace, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """The top level as a graph. It keeps what may fail, and what gives a symbol its value."""
    graph = Graph(list(inputs), list(outputs), trace.scope.nodes)
    live = _Liveness(trace, graph)
    _sweep(graph, live)
    graph.inputs = [value for value in inputs if value in live.values]
    graph.captures = []
    return graph


class _Liveness:
    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.values: set[Value] = set()
        self.nodes: set[Node] = set()
        self._trace = trace
        #: What each value or node needs, once it is needed itself.
        self._needs: dict[Value | Node, list[Value | Node]] = {}
        self._note(graph, None)
        waiting: list[Value | Node] = [*graph.outputs]
        waiting += [node for node in trace.checks if node in self._needs]
        while waiting:
            each = waiting.pop()
            if isinstance(each, Node) and each not in self.nodes:
                self.nodes.add(each)
                waiting += self._needs[each]
            elif isinstance(each, Value) and each not in self.values:
                self.values.add(each)
                waiting += [*self._needs.get(each, ()), *self._sources_of_dims(each)]

    def _sources_of_dims(self, value: Value) -> Iterable[Value]:
        for dim in self._trace.types[value].shape:
            for symbol in symbols_in(dim):
                yield self._trace.symbols[symbol][0]

    def _note(self, graph: Graph, owner: Node | None) -> None:
        needs = self._needs
        for node in graph.nodes:
            bodies = node.subgraphs()
            needs[node] = [owner] if owner else []
            for value in node.writes():
                needs[value] = [node]
            for body in bodies:
                self._note(body, node)
            if node.op == "Loop":
                (body,) = bodies
                needs[node] += [*filter(None, node.inputs[:_LOOP_HEAD]), body.outputs[0]]
                carried = (node.inputs[_LOOP_HEAD:], body.inputs[_LOOP_HEAD:], body.outputs[1:])
                for output, initial, before, after in zip(node.writes(), *carried, strict=True):
                    needs[output].append(before)
                    needs[before] = [output, initial, after]  # type: ignore[list-item]
            else:
                needs[node] += [*filter(None, node.inputs), *(() if bodies else node.writes())]
                for at, output in enumerate(node.writes()):
                    needs[output] += [body.outputs[at] for body in bodies]


def _sweep(graph: Graph, live: _Liveness) -> None:
    graph.nodes = [node for node in graph.nodes if node in live.nodes]
    for node in graph.nodes:
        kept = [at for at, value in enumerate(node.outputs) if value in live.values]
        for body in node.subgraphs():
            if node.op == "Loop":
                chosen = [*range(_LOOP_HEAD), *(at + _LOOP_HEAD for at in kept)]
                node.inputs = [node.inputs[at] for at in chosen]
                body.inputs = [body.inputs[at] for at in chosen]
                body.outputs = [body.outputs[0], *(body.outputs[at + 1] for at in kept)]
            else:
                body.outputs = [body.outputs[at] for at in kept]
            _sweep(body, live)
        node.outputs = [node.outputs[at] for at in kept]
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.writes())}
    reads = (*(value for node in graph.nodes for value in node.reads()), *graph.outputs)
    graph.captures = list(dict.fromkeys(x for x in reads if x not in own and x.spec is None))
