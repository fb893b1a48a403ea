"""Puts the nodes of a graph in an order in which they can run."""

from __future__ import annotations

from ms_dispatch.errors import ModelError
from ms_dispatch.graph import Graph, Node, Value


def arrange(graph: Graph) -> None:
    """Fills in the captures of a graph and its subgraphs, and sorts their nodes.

    Nodes that are already in order stay so.
    """
    known, unknown = set(graph.inputs), dict[Value, None]()
    for node in graph.nodes:
        for subgraph in node.subgraphs():
            arrange(subgraph)
        for value in node.reads():
            if value not in known:
                unknown[value] = None
        known.update(node.writes())
    is_in_order = known.isdisjoint(unknown)
    unknown |= dict.fromkeys(graph.outputs)
    graph.captures = [value for value in unknown if value.spec is None and value not in known]
    if not is_in_order:
        graph.nodes = _sorted(graph.nodes)


def _sorted(nodes: list[Node]) -> list[Node]:
    producers = {value: node for node in nodes for value in node.writes()}
    placed: dict[Node, None] = {}
    for root in nodes:
        if root in placed:
            continue
        # The nodes that wait, each for the next, with the reads that each has yet to look at.
        path = {root: root.reads()}
        stack = [root]
        while stack:
            for value in path[stack[-1]]:
                producer = producers.get(value)
                if producer is None or producer in placed:
                    continue
                if producer in path:
                    raise ModelError(
                        f"the graph has a cycle: {producer} depends on its own output "
                        f"{value.name!r}"
                    )
                path[producer] = producer.reads()
                stack.append(producer)
                break
            else:
                node = stack.pop()
                del path[node]
                placed[node] = None
    return list(placed)
