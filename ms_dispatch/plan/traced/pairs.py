"""Restates complex values as pairs of real ones, along a new last axis.

Capture does complex arithmetic on the parts, so only the ops that move elements are left.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ms_dispatch.graph import Array, Graph, Node, Spec, Value, constant_spec
from ms_dispatch.graph.traced import APPEND, LOAD, SLIDE, STORE
from ms_dispatch.plan.traced.appends import add_node, integers

_COMPLEX, _PARTS = "ms_dispatch::Complex", "ms_dispatch::Parts"
#: These take one more last axis as they stand.
_INDIFFERENT = ("Identity", "If", "Loop", "GatherND", "ScatterND", APPEND, "ms_dispatch::After")
#: Where these have the sizes of their result or of their window.
_SIZES_AT = {"Reshape": 1, "Expand": 1, LOAD: 1, STORE: 2}


def as_pairs(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def without_complex(graph: Graph, types: Mapping[Value, Spec]) -> Graph:
    """Every complex value holds its pairs instead, the inputs and outputs too."""
    nodes: list[Node] = []
    for source in graph.nodes:
        node = replace(source, inputs=[x and _real_constant(x) for x in source.inputs])
        node.attributes = {
            name: without_complex(each, types) if isinstance(each, Graph) else each
            for name, each in source.attributes.items()
        }
        reads = [_complex_spec(x, types) for x in source.inputs]
        writes = [_complex_spec(y, types) for y in source.outputs]
        if any(reads) or any(writes):
            nodes += _on_pairs(node, reads, writes)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes, outputs=[*map(_real_constant, graph.outputs)])


def _complex_spec(value: Value | None, types: Mapping[Value, Spec]) -> Spec | None:
    spec = value and (value.spec or types.get(value))
    return spec if spec and spec.dtype.kind == "c" else None


def _real_constant(value: Value) -> Value:
    array = value.spec.value if value.spec and value.spec.dtype.kind == "c" else None
    return value if array is None else Value(value.name, constant_spec(as_pairs(array)))


def _on_pairs(node: Node, reads: list[Spec | None], writes: list[Spec | None]) -> list[Node]:
    before: list[Node] = []
    after: list[Node] = []
    rank = next(filter(None, (*reads, *writes))).ndim
    inputs, attributes = node.inputs, node.attributes
    if node.op in (_COMPLEX, _PARTS):
        node.op = "Identity"
    elif node.op in _SIZES_AT:
        sizes = inputs[_SIZES_AT[node.op]]
        assert sizes is not None
        inputs[_SIZES_AT[node.op]] = add_node(before, "Concat", sizes, integers([2]), axis=0)
        if "steps" in attributes:
            inputs.append(integers(0))
            attributes["steps"] = (*attributes["steps"], 1)
    elif node.op == "Transpose":
        attributes["perm"] = (*(attributes.get("perm") or range(rank)[::-1]), rank)
    elif node.op in ("Concat", "Gather", SLIDE):
        attributes["axis"] = attributes.get("axis", 0) % rank
    elif node.op == "Shape":
        start, end, _ = slice(attributes.get("start"), attributes.get("end")).indices(rank)
        attributes |= {"start": start, "end": end}
    elif node.op == "Where" and inputs[0]:
        inputs[0] = add_node(before, "Unsqueeze", inputs[0], integers([-1]))
    elif node.op not in _INDIFFERENT:
        for at, value in enumerate(inputs):
            inputs[at] = add_node(before, _COMPLEX, value) if value and reads[at] else value
        node.outputs = list(node.outputs)
        for at, value in enumerate(node.outputs):
            if writes[at]:
                numbers = node.outputs[at] = Value()
                add_node(after, _PARTS, numbers)
                after[-1].outputs = [value]
    for added in (*before, *after):
        added.names = node.names
    return [*before, node, *after]
