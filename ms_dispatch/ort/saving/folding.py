"""Makes initializers of constants and rearranged weights, as quantisers look for weights there.

Only ops that move elements are folded, so no value changes.
"""

from __future__ import annotations

import onnx
from onnx import helper, numpy_helper

from ms_dispatch.errors import Error
from ms_dispatch.graph import Graph, Node, Value, constant_spec
from ms_dispatch.ort.loaded import LoadedModel
from ms_dispatch.ort.options import SessionOptions
from ms_dispatch.ort.runners import Runner
from ms_dispatch.ort.saving import parts
from ms_dispatch.ort.source import Source

_MOVES = {
    "Concat",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
#: Before this IR version every initializer must also be an input.
_FIRST_IR_WITH_FREE_INITIALIZERS = 4


def fold_weights(model: onnx.ModelProto, loaded: LoadedModel) -> None:
    """Rewrites the main graph, whose nodes are in order and whose data is embedded."""
    if model.ir_version < _FIRST_IR_WITH_FREE_INITIALIZERS:
        return
    graph = model.graph
    opset = max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=1)
    interface = {info.name for info in (*graph.input, *graph.output)}
    weights = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in interface}
    folded = []
    for at, node in enumerate(graph.node):
        if node.domain not in ("", "ai.onnx") or not interface.isdisjoint(node.output):
            continue
        for name, result in _results(node, weights, opset, loaded).items():
            weights[name] = graph.initializer.add()
            weights[name].CopyFrom(result)
            weights[name].name = name
        if node.output and node.output[0] in weights:
            folded.append(at)
    for at in reversed(folded):
        del graph.node[at]
    needed = interface.union(*map(parts.reads, graph.node))
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in needed:
            del graph.initializer[at]


def _results(
    node: onnx.NodeProto, weights: dict[str, onnx.TensorProto], opset: int, loaded: LoadedModel
) -> dict[str, onnx.TensorProto]:
    """The node's outputs, or none if it is to stay."""
    if node.op_type == "Constant":
        tensors = [each.t for each in node.attribute if each.name == "value"]
        return dict(zip(node.output, tensors, strict=False))
    if node.op_type not in _MOVES or not all(name in weights for name in node.input if name):
        return {}
    inputs = [
        Value(name, constant_spec(numpy_helper.to_array(weights[name]))) if name else None
        for name in node.input
    ]
    attributes = {
        each.name: tuple(each.ints) if each.type == each.INTS else helper.get_attribute_value(each)
        for each in node.attribute
    }
    outputs = [Value(name) for name in node.output]
    move = Node(node.op_type, inputs, list(outputs), attributes, (node.name,), opset)
    try:
        model = loaded.source.model._replace(graph=Graph([], outputs, [move]), defaults={})
        source = Source(model, loaded.source.snapshot, SessionOptions())
        arrays = Runner(source, source.names("outputs")).call({})
    except Error:  # No run may ever reach this node, and one that does will say what is wrong.
        return {}
    return dict(zip(node.output, map(numpy_helper.from_array, arrays), strict=True))
