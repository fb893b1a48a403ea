"""Takes a classifier's dictionaries and text out of its graph, as C has neither."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Graph, Node, Value, constant_spec
from ms_dispatch.graph.dtypes import number_of

Labels = Sequence[int] | Sequence[str]

_ZIP_MAP = "ai.onnx.ml::ZipMap"
#: Where each classifier has its labels, if they are integers.
_CLASSIFIERS = {
    "ai.onnx.ml::LinearClassifier": "classlabels_ints",
    "ai.onnx.ml::SVMClassifier": "classlabels_ints",
    "ai.onnx.ml::TreeEnsembleClassifier": "classlabels_int64s",
}
_STRINGS = "classlabels_strings"
#: These only move the elements of their first input.
_MOVERS = (*RESHAPES, "Identity", "Gather", "ai.onnx.ml::ArrayFeatureExtractor")


def without_labels(graph: Graph) -> tuple[Graph, dict[str, Labels]]:
    """The graph, and by the names of its outputs the labels that those no longer hold.

    A ZipMap gives its row of scores, and a text label its index. Where anything is computed from
    either, it stays, to be refused.
    """
    nodes, labels = list(graph.nodes), dict[str, Labels]()
    for at, node in enumerate(graph.nodes):
        numbered = _numbered(node)
        if numbered is None or (movers := _only_moved(graph, node.outputs[0])) is None:
            continue
        nodes[at], found = numbered
        for position, mover in movers.items():
            if mover.op == "Cast":
                nodes[position] = replace(mover, op="Identity", attributes={})
        results = {each.outputs[0] for each in (node, *movers.values())}
        labels |= {value.name: found for value in graph.outputs if value in results}
    for node in graph.nodes:
        if node.op in _CLASSIFIERS and node.outputs[1:] and node.op != "ai.onnx.ml::SVMClassifier":
            classes = node.attributes.get(_STRINGS) or node.attributes.get(_CLASSIFIERS[node.op])
            if classes and (scores := node.outputs[1]) in graph.outputs:
                labels[scores.name] = classes
    return replace(graph, nodes=nodes), labels


def _numbered(node: Node) -> tuple[Node, Labels] | None:
    """The node with numbers for its first result, and the labels that go with those."""
    attributes = dict(node.attributes)
    if node.op == _ZIP_MAP:
        labels = attributes.get(_STRINGS) or attributes.get("classlabels_int64s", ())
        return replace(node, op="Identity", attributes={}, opset=None), labels
    if node.op in _CLASSIFIERS and (labels := attributes.pop(_STRINGS, ())):
        attributes[_CLASSIFIERS[node.op]] = tuple(range(len(labels)))
        return replace(node, attributes=attributes), labels
    source = node.inputs[0] if node.op in _MOVERS and node.inputs else None
    table = source.spec.value if source and source.spec else None
    if table is None or table.dtype != object:
        return None
    indices = Value(spec=constant_spec(np.arange(table.size, dtype=np.int64).reshape(table.shape)))
    return replace(node, inputs=[indices, *node.inputs[1:]]), table.ravel().tolist()


def _only_moved(graph: Graph, value: Value | None) -> dict[int, Node] | None:
    """By position, the nodes that carry a value towards the outputs. None if any other reads it."""
    carried, movers = {value}, {}
    for at, node in enumerate(graph.nodes):
        if carried.isdisjoint(node.reads()):
            continue
        keeps_text = node.op == "Cast" and node.attributes.get("to") == number_of(object)
        if not (node.op in _MOVERS or keeps_text) or not carried.isdisjoint(node.inputs[1:]):
            return None
        carried.add(node.outputs[0])
        movers[at] = node
    return movers
