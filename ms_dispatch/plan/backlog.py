"""The nodes that wait behind a deferred task.

Each segment takes only those that have become ready. If it went through all, a chain of
data-dependent shapes would take quadratic time to plan.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from ms_dispatch.graph import Node, Value
from ms_dispatch.plan.specialize import Specializer


class Backlog(NamedTuple):
    """The first four fields are shared by all the segments of a chain."""

    nodes: Sequence[Node]
    #: The positions of the nodes that read each value.
    readers: Mapping[Value, Sequence[int]]
    #: The values that did not exist when the chain began.
    written: Set[Value]
    #: Those that were known to be constant by then. They have no `readers`.
    constants: Mapping[Value, Value]
    #: For each value that exists by now, how many of its readers still wait, if any do.
    unread: Mapping[Value, int]
    #: How many nodes still wait, those of subgraphs included.
    size: int

    @staticmethod
    def split(pending: Sequence[Node], specializer: Specializer) -> tuple[list[Node], Backlog]:
        """The nodes that wait for no other, and the rest."""
        written = {value for node in pending for value in node.writes()}
        first, nodes, readers, constants = [], list[Node](), defaultdict(list), {}
        for node in pending:
            if written.isdisjoint(reads := dict.fromkeys(node.reads())):
                first.append(node)
                continue
            for value in reads:
                typed = specializer.lookup(value)
                if not specializer.is_constant(typed):
                    readers[value].append(len(nodes))
                elif typed is not value:
                    constants[value] = typed
            nodes.append(node)
        unread = {value: len(each) for value, each in readers.items() if value not in written}
        return first, Backlog(
            nodes, dict(readers), written, constants, unread, sum(map(_size, nodes))
        )

    def lacks(self, value: Value, specializer: Specializer) -> bool:
        return value in self.written and value not in specializer.typed

    def awaited(self, pending: Iterable[Node]) -> list[Value]:
        """The outputs of these nodes that others wait for."""
        return [value for node in pending for value in node.writes() if value in self.readers]

    def visit_ready(self, specializer: Specializer, visited: Sequence[Node]) -> Backlog:
        """Visits what the `visited` nodes have made ready, and so on. Gives what is left."""
        specializer.typed.update(self.constants)
        unread, size = dict(self.unread), self.size
        woken: list[int] = []

        def wake_readers(node: Node) -> None:
            for value in node.writes():
                if value in specializer.typed and value in self.readers:
                    unread[value] = len(self.readers[value])
                    for position in self.readers[value]:
                        heapq.heappush(woken, position)

        for node in visited:
            wake_readers(node)
        last = -1
        while woken:
            previous, last = last, heapq.heappop(woken)
            node = self.nodes[last]
            if last == previous or any(self.lacks(x, specializer) for x in node.reads()):
                continue
            specializer.visit(node)
            size -= _size(node)
            for value in {*node.reads()} & unread.keys():
                unread[value] -= 1
            wake_readers(node)
        return self._replace(unread={x: count for x, count in unread.items() if count}, size=size)


def _size(node: Node) -> int:
    return 1 + sum(1 for graph in node.subgraphs() for _ in graph.walk())
