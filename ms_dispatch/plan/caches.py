"""Tells which inputs of a model are a decoder's past keys and values."""

from __future__ import annotations

from collections.abc import Iterator

from ms_dispatch.graph import Graph, Value
from ms_dispatch.graph.metadata import may_be_cache

#: The inputs of each op that it adds positions to.
_PASTS = {
    "Attention": slice(4, 6),
    "com.microsoft::GroupQueryAttention": slice(3, 5),
    "com.microsoft::MultiHeadAttention": slice(6, 8),
}


def find_caches(graph: Graph) -> set[Value]:
    """The inputs of shape [batch, heads, positions, width] whose open positions a node extends."""
    candidates = {x for x in graph.inputs if x.declared and may_be_cache(x.declared.shape)}
    return candidates.intersection(_extended(graph)) if candidates else candidates


def _extended(graph: Graph) -> Iterator[Value | None]:
    """A merged decoder has its Concats in a branch."""
    for node in graph.nodes:
        if node.op == "If":
            for branch in node.subgraphs():
                yield from _extended(branch)
        elif node.op == "Concat":
            is_appending = len(node.inputs) == 2 and node.attributes.get("axis") in (2, -2)
            if is_appending and not set(node.outputs).isdisjoint(graph.outputs):
                yield node.inputs[0]
        elif node.op in _PASTS:
            yield from node.inputs[_PASTS[node.op]]
