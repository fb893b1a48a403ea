"""Restates a ring buffer's rotation, whose pieces have sizes that only a run knows, as a Gather."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ms_dispatch.graph import Graph, Node, Spec, Value
from ms_dispatch.graph.dims import simplify
from ms_dispatch.graph.traced import LOAD
from ms_dispatch.plan.traced.appends import add_node, integers


def with_rotations_gathered(graph: Graph, types: Mapping[Value, Spec]) -> Graph:
    """Each Concat of two slices of one array, where their sizes vary and their sum does not."""
    loads = {node.outputs[0]: node for node in graph.nodes if node.op == LOAD}
    nodes: list[Node] = []
    for node in graph.nodes:
        attributes = {
            name: with_rotations_gathered(each, types) if isinstance(each, Graph) else each
            for name, each in node.attributes.items()
        }
        pieces = [loads[x] for x in node.inputs if x in loads and node.op == "Concat"]
        is_pair = len(pieces) == len(node.inputs) == 2
        gathered = _gathered(node, pieces, types) if is_pair else []
        nodes += gathered or [replace(node, attributes=attributes)]
    return replace(graph, nodes=nodes)


def _sizes(value: Value | None, types: Mapping[Value, Spec]) -> list[int | None]:
    spec = value and (value.spec or types.get(value))
    dims = map(simplify, spec.shape) if spec else ()
    return [dim if isinstance(dim, int) else None for dim in dims]


def _gathered(concat: Node, pieces: list[Node], types: Mapping[Value, Spec]) -> list[Node]:
    source = pieces[0].inputs[0]
    whole, joined = _sizes(source, types), _sizes(concat.outputs[0], types)
    if source is None or not whole or None in whole or pieces[1].inputs[0] is not source:
        return []
    axis = concat.attributes["axis"] % len(whole)
    varying = [None if at == axis else size for at, size in enumerate(whole)]
    for piece in pieces:
        if set(piece.attributes["steps"]) != {1} or _sizes(piece.outputs[0], types) != varying:
            return []
    count, nodes = joined[axis], list[Node]()
    if count is None:
        return []

    def add(op: str, *inputs: Value | None) -> Value:
        return add_node(nodes, op, *filter(None, inputs))

    length = add("Gather", pieces[0].inputs[1], integers(axis))
    first, second = (piece.inputs[2 + axis] for piece in pieces)
    places = integers(np.arange(count))
    starts = add("Where", add("Less", places, length), first, add("Sub", second, length))
    add_node(nodes, "Gather", source, add("Add", places, starts), axis=axis)
    nodes[-1].outputs = concat.outputs
    for node in nodes:
        node.names = concat.names
    return nodes
