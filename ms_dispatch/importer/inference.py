"""The types and shapes that ONNX infers for a graph's outputs. This imports the onnx package."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ms_dispatch.graph import Declaration, Graph, Node, Value
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.importer.messages import TypeProto
from ms_dispatch.importer.tensors import read_type
from ms_dispatch.importer.wire import decode

#: Larger constants are weights, whose values decide no shape.
_MAX_SHAPE_ELEMENTS = 256


def infer_outputs(graph: Graph) -> list[Declaration]:
    """One for each output. What follows from an op outside the standard stays unknown."""
    model = _Outline().model(graph)
    try:
        outputs = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
    except Exception:  # On an ill-formed node ONNX raises whatever its C++ threw.
        outputs = model.graph.output
    named = {dim for x in graph.inputs if x.declared for dim in x.declared.shape or ()}
    found = [read_type(decode(TypeProto, info.type.SerializeToString())) for info in outputs]
    return [_without_made_up_names(each, named) for each in found]


def _without_made_up_names(found: Declaration, named: set[int | str | None]) -> Declaration:
    if found.shape is None:
        return found
    dims = (dim if isinstance(dim, int) or dim in named else None for dim in found.shape)
    return replace(found, shape=tuple(dims))


class _Outline:
    """Writes a Graph as a ModelProto without its weights."""

    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._opsets: dict[str, int] = {}

    def model(self, graph: Graph) -> onnx.ModelProto:
        main = self._graph(graph)
        for value, name in self._names.items():
            if value.spec is None:
                continue
            array = value.spec.value if value.spec.size <= _MAX_SHAPE_ELEMENTS else None
            if array is not None and array.dtype.kind in "biuf":
                main.initializer.append(numpy_helper.from_array(array, name))
            else:
                dtype, shape = number_of(value.spec.dtype), [*map(int, value.spec.shape)]
                main.input.append(helper.make_tensor_value_info(name, dtype, shape))
        opsets = {"": onnx.defs.onnx_opset_version(), **self._opsets}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(main, opset_imports=imports)

    def _name(self, value: Value | None) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}") if value else ""

    def _graph(self, graph: Graph) -> onnx.GraphProto:
        nodes = list(map(self._node, graph.nodes))
        # An output may be an input, a constant or an outer value, for which ONNX infers nothing.
        copies = [Node("Identity", [value], [Value()]) for value in graph.outputs]
        nodes += map(self._node, copies)
        outputs = [onnx.ValueInfoProto(name=self._name(copy.outputs[0])) for copy in copies]
        return helper.make_graph(nodes, "outline", list(map(self._input, graph.inputs)), outputs)

    def _input(self, value: Value) -> onnx.ValueInfoProto:
        name, declared = self._name(value), value.declared
        if declared is None or declared.dtype is None:
            return onnx.ValueInfoProto(name=name)
        return helper.make_tensor_value_info(name, number_of(declared.dtype), declared.shape)

    def _node(self, node: Node) -> onnx.NodeProto:
        domain, _, op_type = node.op.rpartition("::")
        if domain or node.opset:
            self._opsets.setdefault(domain, node.opset or 1)
        inputs, outputs = list(map(self._name, node.inputs)), list(map(self._name, node.outputs))
        proto = helper.make_node(op_type, inputs, outputs, domain=domain)
        for name, value in node.attributes.items():
            if (written := self._attribute(value)) is not None:
                proto.attribute.append(helper.make_attribute(name, written))
        return proto

    def _attribute(self, value: object) -> Any:
        if isinstance(value, Graph):
            return self._graph(value)
        if isinstance(value, np.ndarray):
            return numpy_helper.from_array(value)
        if isinstance(value, tuple):
            return [self._attribute(item) for item in value] or None
        return None if isinstance(value, Declaration) else value
