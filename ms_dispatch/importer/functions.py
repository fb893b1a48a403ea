"""The bodies that stand in for ops: a model's own functions, and those in ONNX's schemas."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import ModelError
from ms_dispatch.importer.limits import MAX_NESTING, MAX_NODES
from ms_dispatch.importer.protobuf import messages, text
from ms_dispatch.records import record

_Key = tuple[str, str, str]


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else text(proto.domain)


@record
class Body:
    """A FunctionProto, and the AttributeProtos that apply where a call gives none."""

    function: Any
    defaults: dict[str, Any]
    #: Whether the model defines it, so that its nodes' names mean something to the user.
    local: bool


class Functions:
    """Finds the body for a node of one model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._local = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[_Key, int] = {}
        if self._local and self._size(model.graph.node, ()) > MAX_NODES:
            raise ModelError(f"the model's functions expand to over {MAX_NODES:,} nodes, the limit")

    def body(self, node: Any, opset: int) -> Body | None:
        function = self._local.get(_callee(node))
        if function is not None:
            return Body(function, {a.name: a for a in function.attribute_proto}, local=True)
        return self._schema_body(node, opset)

    def _size(self, nodes: Any, callers: tuple[_Key, ...]) -> int:
        """How many nodes these become. Counting first refuses an explosion before it is built."""
        total = 0
        for node in _nested_nodes(nodes):
            key = _callee(node)
            if key in callers:
                cycle = " -> ".join(text(name) for _, name, _ in (*callers, key))
                raise ModelError(f"function {text(node.op_type)!r} calls itself: {cycle}")
            if key in self._local and key not in self._sizes:
                if len(callers) >= MAX_NESTING:
                    raise ModelError(f"functions are nested beyond the limit of {MAX_NESTING}")
                self._sizes[key] = self._size(self._local[key].node, (*callers, key))
            total += 1 + self._sizes.get(key, 0)
        return total

    def _schema_body(self, node: Any, opset: int) -> Body | None:
        domain = domain_of(node)
        if domain and not domain.startswith("ai.onnx"):
            return None
        import onnx.defs

        name, opset = text(node.op_type), min(opset, onnx.defs.onnx_opset_version())
        if opset < 1 or not onnx.defs.has(name, opset, domain):
            return None
        schema: Any = onnx.defs.get_schema(name, opset, domain)
        typed = schema.has_context_dependent_function
        versions = (
            schema.context_dependent_function_opset_versions
            if typed
            else schema.function_opset_versions
        )
        if not versions:
            return None
        version = max((v for v in versions if v <= opset), default=min(versions))
        if typed:
            content = self._typed_body(schema, version, node)
        else:
            content = schema.get_function_with_opset_version(version)
        if not content:
            return None
        attributes = schema.attributes.items()
        defaults = {key: a.default_value for key, a in attributes if a.default_value.type}
        return Body(messages().FunctionProto.FromString(content), defaults, local=False)

    def _typed_body(self, schema: Any, version: int, node: Any) -> bytes | None:
        """The body of an op that ONNX writes anew for each node's attributes and input types."""
        import onnx.checker

        types = [self._types.get(name) if name else b"" for name in node.input]
        if None in types:
            return None
        try:
            # ONNX's builders trust the node, so it must be checked first.
            context = onnx.checker.C.CheckerContext()
            context.ir_version = self._model.ir_version
            context.opset_imports = {domain_of(o): o.version for o in self._model.opset_import}
            if not any(attribute.HasField("g") for attribute in node.attribute):
                onnx.checker.check_node(node, context)
            build = schema.get_context_dependent_function_with_opset_version
            return bytes(build(version, node.SerializeToString(), types))
        except Exception as error:
            raise ModelError(f"{node.op_type} node {text(node.name)!r}: {error}") from None

    @cached_property
    def _types(self) -> dict[str, bytes]:
        """The serialized TypeProto of each value for which ONNX can infer one."""
        import onnx.helper
        import onnx.shape_inference

        try:
            main = onnx.shape_inference.infer_shapes(self._model).graph
        except Exception:  # What the model declares may still be enough.
            main = self._model.graph
        types = {}
        nested = (a.g for n in _nested_nodes(main.node) for a in n.attribute if a.HasField("g"))
        for graph in (main, *nested):
            for tensor in graph.initializer:
                kind = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
                types[tensor.name] = kind.SerializeToString()
            for info in (*graph.output, *graph.value_info, *graph.input):
                if info.type.WhichOneof("value"):
                    types[info.name] = info.type.SerializeToString()
        return types


def _callee(node: Any) -> _Key:
    return domain_of(node), node.op_type, node.overload


def _nested_nodes(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nested_nodes(attribute.g.node)
