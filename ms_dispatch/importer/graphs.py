"""Turns a GraphProto into a Graph: names become Values, and function calls their bodies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ms_dispatch.dispatch import find_op
from ms_dispatch.errors import ModelError, UnsupportedError
from ms_dispatch.graph import Graph, Node, Value, constant_spec
from ms_dispatch.graph.dtypes import dtype_of
from ms_dispatch.graph.seeds import RANDOM_OPS, give_stream
from ms_dispatch.importer.attributes import check_attributes
from ms_dispatch.importer.files import ModelFile
from ms_dispatch.importer.functions import Body, Functions
from ms_dispatch.importer.limits import MAX_NESTING, NEWEST_OPSETS
from ms_dispatch.importer.messages import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OpsetProto,
    domain_of,
)
from ms_dispatch.importer.ordering import arrange
from ms_dispatch.importer.tensors import Array, read_sparse_tensor, read_tensor, read_type
from ms_dispatch.importer.wire import integer_array, integers
from ms_dispatch.text import printable


class _Kind(IntEnum):
    """AttributeProto's types."""

    FLOAT = 1
    INT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    FLOATS = 6
    INTS = 7
    STRINGS = 8
    TENSORS = 9
    SPARSE_TENSOR = 11
    TYPE = 13


_PLAIN_ATTRIBUTES: dict[int, Callable[[AttributeProto], Any]] = {
    _Kind.FLOAT: lambda attribute: attribute.f,
    _Kind.INT: lambda attribute: attribute.i,
    _Kind.STRING: lambda attribute: attribute.s,
    _Kind.FLOATS: lambda attribute: tuple(np.frombuffer(attribute.floats, "<f4").tolist()),
    _Kind.INTS: lambda attribute: integers(attribute.ints),
    _Kind.STRINGS: lambda attribute: tuple(attribute.strings),
    _Kind.TYPE: lambda attribute: read_type(attribute.tp),
}
#: The attributes that may hold a Constant node's value: their types, and the dtype if implied.
_CONSTANT_FORMS = {
    "value": (_Kind.TENSOR, None),
    "sparse_value": (_Kind.SPARSE_TENSOR, None),
    "value_float": (_Kind.FLOAT, np.float32),
    "value_floats": (_Kind.FLOATS, np.float32),
    "value_int": (_Kind.INT, np.int64),
    "value_ints": (_Kind.INTS, np.int64),
    "value_string": (_Kind.STRING, object),
    "value_strings": (_Kind.STRINGS, object),
}
#: The ops of this prefix have millions of numbers, which stay in arrays from this length on.
_FORESTS, _LONG_LIST_BYTES = "ai.onnx.ml::TreeEnsemble", 2**12
#: onnxruntime's optimizer writes these for the CPU or the device that it runs on.
_MACHINE_SPECIFIC_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


@dataclass(eq=False, repr=False)
class _Scope:
    """What the names in one graph or function body mean."""

    opsets: Mapping[str, int]
    #: None for a function's optional input that its caller left out.
    values: dict[str, Value | None]
    outer: _Scope | None = None
    depth: int = 0
    #: In a function: its attributes, each with the scope in which it was written.
    arguments: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    #: In a function: the calling node's name, and whether inner nodes add their own to it.
    caller: str = ""
    names_nodes: bool = True

    def find(self, name: str, reader: Node | str) -> Value | None:
        scope: _Scope | None = self
        while scope is not None:
            if name in scope.values:
                return scope.values[name]
            scope = scope.outer
        raise ModelError(f"{reader} reads {name!r}, which nothing in the model defines")


def _opsets(imports: Sequence[OpsetProto]) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in imports}
    for domain, newest in NEWEST_OPSETS.items():
        if opsets.get(domain, 1) > newest:
            raise UnsupportedError(
                f"the model needs opset {opsets[domain]} of {domain or 'ONNX'}, "
                f"and the newest supported is {newest}"
            )
    return opsets


class GraphReader:
    """Reads the graph of one ModelProto.

    Nodes whose op type or name is in `keep` are never replaced by a function's body.
    `weights` are used instead of the initializers of the same names.
    """

    def __init__(
        self,
        model: ModelProto,
        file: ModelFile,
        keep: Collection[str],
        weights: Mapping[str, Array],
    ) -> None:
        self._model, self._file, self._keep, self._weights = model, file, keep, weights
        #: The names in `weights` that the model has.
        self.replaced: set[str] = set()
        self._functions = Functions(model)
        self._node_names: set[str] = set()
        self._node_count = 0
        self._find = functools.cache(find_op)

    def read(self) -> Graph:
        """The main graph. An initializer listed as an input is a constant among its inputs."""
        opsets = _opsets(self._model.opset_import) or {"": 1}
        graph = self._graph(self._model.graph, _Scope(opsets, {}))
        arrange(graph)
        return graph

    def _graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        values = scope.values
        for tensor in proto.initializer:
            given = self._given(tensor.name, tensor.data_type, tensor.dims)
            array = read_tensor(tensor, self._file) if given is None else given
            values[tensor.name] = _constant(tensor.name, array)
        for sparse in proto.sparse_initializer:
            name = sparse.values.name
            given = self._given(name, sparse.values.data_type, sparse.dims)
            array = read_sparse_tensor(sparse, self._file) if given is None else given
            values[name] = _constant(name, array)
        inputs: dict[str, Value] = {}
        for info in proto.input:
            if info.name in inputs:
                raise ModelError(f"the input {info.name!r} is listed twice")
            value = values.get(info.name) or Value(info.name)
            value.declared = read_type(info.type)
            values[info.name] = inputs[info.name] = value
        nodes = self._nodes(proto.node, scope, {})
        outputs = []
        for info in proto.output:
            output = scope.find(info.name, "a graph's output")
            if output is None:
                raise ModelError(f"the output {info.name!r} is an input that was left out")
            # A subgraph may return an outer value, of which the main graph has the last word.
            if output.declared is None or (scope.outer is None and info.name not in inputs):
                output.declared = read_type(info.type)
            outputs.append(output)
        # A subgraph's inputs are fed by position, and old exporters list its weights among them.
        fed = [value for value in inputs.values() if value.spec is None or scope.outer is None]
        return Graph(fed, outputs, nodes, name=proto.name)

    def _given(self, name: str, data_type: int, dims: bytes) -> Array | None:
        """A copy of the weight that replaces an initializer, if there is one."""
        given = self._weights.get(name)
        if given is None:
            return None
        dtype, shape = dtype_of(data_type), integers(dims)
        if (given.dtype, given.shape) != (dtype, shape):
            raise ModelError(
                f"the initializer {name!r} is {dtype}{list(shape)}, "
                f"and {given.dtype}{list(given.shape)} was given for it"
            )
        self.replaced.add(name)
        return given.copy()

    def _nodes(
        self, protos: Sequence[NodeProto], scope: _Scope, results: Mapping[str, Value]
    ) -> list[Node]:
        """Reads nodes in any order. The names in `results` stand for Values that already exist."""
        for proto in protos:
            self._node_names.add(proto.name)
            for name in filter(None, proto.output):
                if name in scope.values:
                    raise ModelError(f"{name!r} is defined twice in one graph")
                scope.values[name] = results.get(name) or Value(name)
        nodes: list[Node] = []
        for proto in protos:
            nodes += self._node(proto, scope)
        return nodes

    def _node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        domain, op_type = domain_of(proto), proto.op_type
        op = f"{domain}::{op_type}" if domain else op_type
        outputs = [scope.values[name] if name else None for name in proto.output]
        node = Node(op, [], outputs, {}, (self._name(proto, scope),), scope.opsets.get(domain))
        attributes = {}
        for attribute in proto.attribute:
            name = attribute.name
            if name.startswith("__"):  # ONNX leaves such names to tools, for their own notes.
                continue
            if name in attributes:
                raise ModelError(f"{node} has the attribute {name!r} twice")
            if not attribute.ref_attr_name:
                attributes[name] = attribute, scope
            elif attribute.ref_attr_name in scope.arguments:
                attributes[name] = scope.arguments[attribute.ref_attr_name]
        if op == "Constant":
            self._define_constant(node, attributes, is_replaceable=not scope.caller)
            return []

        node.inputs = [scope.find(name, node) if name else None for name in proto.input]
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        defined = self._find(op)
        if defined is None and not any(n in self._keep for n in (op, op_type, node.name)):
            body = self._functions.body(proto, node.opset or 0)
            if body is not None:
                return self._inline(node, attributes, body, scope)
            if domain in _MACHINE_SPECIFIC_DOMAINS:
                raise UnsupportedError(
                    f"{node} shows that onnxruntime optimized this file for one machine: load the "
                    "original model, or one saved at ORT_ENABLE_EXTENDED or a lower level"
                )
        if not domain and (node.opset or 0) < 1:
            raise ModelError(f"{node} needs an opset of ONNX, and the model imports none")
        while node.outputs and node.outputs[-1] is None:
            node.outputs.pop()
        for name, (attribute, home) in attributes.items():
            # It becomes a keyword, which Python's own messages quote as it is.
            node.attributes[printable(name)] = self._attribute(node, attribute, home, scope.depth)
        check_attributes(node, defined)
        if op in RANDOM_OPS:
            give_stream(node, self._node_count)
        return [node]

    def _name(self, proto: NodeProto, scope: _Scope) -> str:
        """The node's name; one without gets its op type and its position in the model."""
        self._node_count += 1
        if not scope.names_nodes:
            return scope.caller
        name = proto.name
        if not name:
            name = f"{proto.op_type}_{self._node_count - 1}"
            while name in self._node_names:
                name += "_"
        return f"{scope.caller}/{name}" if scope.caller else name

    def _attribute(self, node: Node, attribute: AttributeProto, home: _Scope, depth: int) -> Any:
        kind = attribute.type
        is_long = len(attribute.ints) + len(attribute.floats) >= _LONG_LIST_BYTES
        if is_long and node.op.startswith(_FORESTS) and kind in (_Kind.INTS, _Kind.FLOATS):
            from ms_dispatch.graph.numbers import Numbers

            if kind == _Kind.INTS:
                return Numbers(integer_array(attribute.ints))
            return Numbers(np.frombuffer(attribute.floats, "<f4"))
        if kind in _PLAIN_ATTRIBUTES:
            return _PLAIN_ATTRIBUTES[kind](attribute)
        if kind == _Kind.TENSOR:
            return read_tensor(attribute.t, self._file)
        if kind == _Kind.TENSORS:
            return tuple(read_tensor(tensor, self._file) for tensor in attribute.tensors)
        if kind == _Kind.SPARSE_TENSOR:
            return read_sparse_tensor(attribute.sparse_tensor, self._file)
        if kind == _Kind.GRAPH:
            inner = replace(home, values={}, outer=home, depth=_deeper(depth, node))
            return self._graph(attribute.g, inner)
        raise UnsupportedError(
            f"{node}: attribute {attribute.name!r} is of type {kind}, which is not supported"
        )

    def _define_constant(
        self, node: Node, attributes: dict[str, tuple[AttributeProto, _Scope]], is_replaceable: bool
    ) -> None:
        """Outside functions, a Constant's tensor counts as an initializer of its output's name."""
        if len(attributes) != 1 or len(node.outputs) != 1:
            raise ModelError(f"{node} must have one attribute and one output")
        ((name, (attribute, home)),) = attributes.items()
        kind, dtype = _CONSTANT_FORMS.get(name, (None, None))
        if attribute.type != kind:
            raise ModelError(f"{node}: attribute {name!r} does not hold a constant")
        for output in node.writes():
            array = None
            if is_replaceable and kind == _Kind.TENSOR:
                array = self._given(output.name, attribute.t.data_type, attribute.t.dims)
            if array is None:
                array = np.asarray(self._attribute(node, attribute, home, 0), dtype)
            output.spec = constant_spec(array)

    def _inline(
        self,
        call: Node,
        attributes: dict[str, tuple[AttributeProto, _Scope]],
        body: Body,
        outer: _Scope,
    ) -> list[Node]:
        function = body.function
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"{call} has more inputs or outputs than its function")
        values: dict[str, Value | None] = dict.fromkeys(function.input)
        values.update(zip(function.input, call.inputs, strict=False))
        defaults = {name: (attribute, outer) for name, attribute in body.defaults.items()}
        scope = _Scope(
            opsets={**outer.opsets, **_opsets(function.opset_import)},
            values=values,
            depth=_deeper(outer.depth, call),
            arguments=defaults | attributes,
            caller=call.name,
            names_nodes=body.local,
        )
        pairs = zip(function.output, call.outputs, strict=False)
        results = [(name, value) for name, value in pairs if value is not None]
        nodes = self._nodes(function.node, scope, dict(results))
        # A function may return one of its inputs, or one value twice.
        for name, value in results:
            source = scope.find(name, call)
            if source is not value:
                nodes.append(Node("Identity", [source], [value], names=call.names))
        return nodes


def _constant(name: str, array: Array) -> Value:
    return Value(name, constant_spec(array))


def _deeper(depth: int, node: Node) -> int:
    if depth >= MAX_NESTING:
        raise ModelError(f"{node} is nested beyond the limit of {MAX_NESTING}")
    return depth + 1
