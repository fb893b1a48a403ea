"""Who reads each value of a graph: so when it dies, and whether it needs memory of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from ms_dispatch.graph import Node, Value


class Uses:
    """`passes_through(node)` says whether a node reads each operand at the position it computes."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Value],
        passes_through: Callable[[Node], bool],
    ) -> None:
        #: The values that each node is the last to read.
        self.dying: dict[Node, list[Value]] = {}
        #: The values that are read in just one loop nest, which can therefore compute them.
        self.fused: set[Value] = set()
        self._nests: dict[Value, set[object]] = defaultdict(set)
        for position, value in enumerate(outputs):
            self._nests[value].add(position)
        for node in reversed(nodes):
            self._visit(node, passes_through)

    def is_read(self, value: Value) -> bool:
        return value in self._nests

    def _visit(self, node: Node, passes_through: Callable[[Node], bool]) -> None:
        nest: object = node
        for value in node.writes():
            if len(readers := self._nests.get(value, ())) == 1 and None not in readers:
                self.fused.add(value)
                nest = next(iter(readers)) if passes_through(node) else node
        self.dying[node] = [x for x in dict.fromkeys(node.reads()) if x not in self._nests]
        for value in filter(None, node.inputs):
            self._nests[value].add(nest)
        for graph in node.subgraphs():
            for value in graph.captures:
                self._nests[value].add(None)
