"""The graphs and tensors inside a ModelProto."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The names that a node reads, those which its subgraphs take from outside included."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {each.name for each in graph.input} | {each.name for each in graph.initializer}
        own.update(each.values.name for each in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        names = [name for inner in graph.node for name in reads(inner)]
        names += [each.name for each in graph.output]
        yield from (name for name in names if name not in own)


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph, and those inside it at any depth."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs_in(subgraph)


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield from graphs_in(model.graph)
    for attribute in _function_attributes(model):
        if attribute.HasField("g"):
            yield from graphs_in(attribute.g)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from _attribute_tensors(_function_attributes(model))
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        for node in graph.node:
            yield from _attribute_tensors(node.attribute)


def _function_attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for function in model.functions:
        yield from function.attribute_proto
        for node in function.node:
            yield from node.attribute


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        yield from attribute.tensors
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
