"""Puts the nodes of a graph in an order in which they can run."""

from __future__ import annotations

from ms_dispatch.errors import ModelError
from ms_dispatch.graph import Graph, Node, Value


def arrange(graph: Graph) -> None:
    """Fills in the captures of a graph and its subgraphs, and sorts their nodes.

    Nodes that are already in order stay so.
    """
    for node in graph.nodes:
        for subgraph in node.subgraphs():
            arrange(subgraph)
    producers = {value: node for node in graph.nodes for value in node.writes()}
    own = {*graph.inputs, *producers}
    reads = [*(value for node in graph.nodes for value in node.reads()), *graph.outputs]
    graph.captures = [v for v in dict.fromkeys(reads) if v.spec is None and v not in own]
    graph.nodes = _sorted(graph.nodes, producers)


def _sorted(nodes: list[Node], producers: dict[Value, Node]) -> list[Node]:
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
