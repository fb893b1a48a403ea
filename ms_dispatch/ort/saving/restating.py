"""A session's model as a ModelProto that stands alone."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping
from math import prod

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ms_dispatch.errors import ModelError
from ms_dispatch.graph import Array, Declaration
from ms_dispatch.graph.dtypes import dtype_of, number_of
from ms_dispatch.importer.bits import stored_size
from ms_dispatch.importer.external import ExternalData
from ms_dispatch.ort.loaded import LoadedModel
from ms_dispatch.ort.options import GraphOptimizationLevel
from ms_dispatch.ort.saving import parts
from ms_dispatch.ort.saving.folding import fold_weights
from ms_dispatch.ort.source import Ports


def restate(
    content: bytes, external: ExternalData, weights: Mapping[str, Array], loaded: LoadedModel
) -> onnx.ModelProto:
    """The serialized model with all its data inside it, and the session's weights and sizes."""
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        raise ModelError(f"the model is corrupt: {error}") from None
    model.ClearField("training_info")
    for graph in parts.graphs_in(model.graph):
        _replace_weights(graph, weights)
    for tensor in parts.all_tensors(model):
        _embed(tensor, external)
    for body in (*parts.all_graphs(model), *model.functions):
        _sort_nodes(body)
    _declare_interface(model.graph, loaded)
    if loaded.source.options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL:
        fold_weights(model, loaded)
    return model


def _replace_weights(graph: onnx.GraphProto, weights: Mapping[str, Array]) -> None:
    for sparse in list(graph.sparse_initializer):
        if sparse.values.name in weights:
            graph.initializer.add(name=sparse.values.name)
            graph.sparse_initializer.remove(sparse)
    tensors = [(tensor.name, tensor) for tensor in graph.initializer]
    for node in graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            tensors += [(node.output[0], each.t) for each in node.attribute if each.name == "value"]
    for name, tensor in tensors:
        if name in weights:
            tensor.CopyFrom(numpy_helper.from_array(weights[name], name))


def _embed(tensor: onnx.TensorProto, external: ExternalData) -> None:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if min(tensor.dims, default=0) < 0:
            raise ModelError(f"tensor {tensor.name!r} has a negative size")
        size = stored_size(dtype_of(tensor.data_type), prod(tensor.dims))
        data = external.read(entries, size).tobytes()
        for field in ("float_data", "int32_data", "int64_data", "double_data", "uint64_data"):
            tensor.ClearField(field)
        tensor.raw_data = data
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _sort_nodes(body: onnx.GraphProto | onnx.FunctionProto) -> None:
    """A session takes nodes in any order, but ONNX has each after those that it reads."""
    producers = {name: at for at, node in enumerate(body.node) for name in node.output}
    needs = {
        at: [producers[name] for name in parts.reads(node) if name in producers]
        for at, node in enumerate(body.node)
    }
    if all(earlier < at for at in needs for earlier in needs[at]):
        return
    try:
        nodes = [body.node[at] for at in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ModelError(f"the nodes of {body.name!r} form a cycle") from None
    body.ClearField("node")
    body.node.extend(nodes)


def _declare_interface(graph: onnx.GraphProto, loaded: LoadedModel) -> None:
    inputs = {value.name: value.declared for value in loaded.source.model.graph.inputs}
    for info in graph.input:
        _declare(info, inputs.get(info.name) or Declaration())
    for info, value in zip(graph.output, Ports(loaded.output_ports).values, strict=True):
        _declare(info, value.declared or Declaration())


def _declare(info: onnx.ValueInfoProto, declared: Declaration) -> None:
    if declared.dtype is None:
        return
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        info.type.CopyFrom(helper.make_tensor_type_proto(0, declared.shape))
    info.type.tensor_type.elem_type = number_of(declared.dtype)
    for dim, size in zip(info.type.tensor_type.shape.dim, declared.shape or (), strict=False):
        if isinstance(size, int):
            dim.dim_value = size
