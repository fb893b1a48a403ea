"""The constants that are folded only once the rewrites have seen them, as dequantised weights are.

A later segment or a subgraph that reads one gets the nodes that make it. If it got their result as
an input, its layers would see neither integers nor a constant.
"""

from __future__ import annotations

from collections.abc import Iterable

from ms_dispatch import operators
from ms_dispatch.graph import Node, Value, constant_of
from ms_dispatch.plan.fold import is_modest


class LateConstants:
    """The typed nodes that make such constants, in an order in which they can run."""

    def __init__(self, inherited: Iterable[Node] = ()) -> None:
        self._inherited = tuple(inherited)
        self.nodes = list(self._inherited)
        self._values = {value for node in self.nodes for value in node.writes()}

    def __contains__(self, value: Value) -> bool:
        return value in self._values

    def note(self, node: Node) -> None:
        """Keeps a node that has joined the graph, if it can be folded later."""
        for value in node.inputs:
            if value is not None and value not in self._values and not constant_of(value.spec):
                return
        definition = operators.load(node.op)
        if not (definition and definition.pure) or (node.choice and node.choice.overrides):
            return
        results = [value.spec for value in node.writes() if value.spec]
        inputs = [spec for spec in node.input_specs if spec]
        if len(results) == len(node.outputs) and is_modest(results, inputs):
            self.nodes.append(_copy(node))
            self._values.update(node.writes())

    def inherited(self) -> list[Node]:
        """The nodes from earlier segments and enclosing graphs, to go before this graph's own."""
        return [_copy(node) for node in self._inherited]


def _copy(node: Node) -> Node:
    """Rewrites change a graph's nodes in place."""
    copy = node.reading(list(node.inputs))
    copy.choice = node.choice
    return copy
