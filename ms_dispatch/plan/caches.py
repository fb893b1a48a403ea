"""Tells which inputs of a model are a decoder's past keys and values."""

from __future__ import annotations

from ms_dispatch.graph import Graph, Value
from ms_dispatch.graph.nodes import may_be_cache

#: The inputs of each op that it adds positions to.
_PASTS = {
    "Attention": slice(4, 6),
    "Concat": slice(0, 1),
    "com.microsoft::GroupQueryAttention": slice(3, 5),
    "com.microsoft::MultiHeadAttention": slice(6, 8),
}


def find_caches(graph: Graph) -> set[Value]:
    """The inputs of shape [batch, heads, positions, width] whose open positions a node extends."""
    candidates = {x for x in graph.inputs if x.declared and may_be_cache(x.declared.shape)}
    caches = set()
    for node in graph.nodes if candidates else ():
        if node.op == "Concat":
            is_appending = len(node.inputs) == 2 and node.attributes.get("axis") in (2, -2)
            if not (is_appending and node.outputs[0] in graph.outputs):
                continue
        if node.op in _PASTS:
            caches |= candidates.intersection(node.inputs[_PASTS[node.op]])
    return caches
