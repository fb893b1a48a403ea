"""What ONNX's standard says of an op. This imports the onnx package, which takes long."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import onnx

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import ModelError
from ms_dispatch.text import printable


def operand_names(key: str, which: str) -> list[str]:
    """The names of the op's "inputs" or "outputs"; none for an op outside the standard."""
    return [operand.name for operand in getattr(_schema(key), which, ())]


def newest_version(key: str) -> int | None:
    """The opset in which the op last changed."""
    return getattr(_schema(key), "since_version", None)


@functools.cache
def _schema(key: str) -> Any:
    domain, _, name = key.rpartition("::")
    return onnx.defs.get_schema(name, domain) if onnx.defs.has(name, domain) else None


class StandardBodies:
    """The functions by which ONNX defines ops, for the nodes of the model that `read` gives.

    Messages come and go serialized.
    """

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read = read

    def find(
        self, serialized: bytes, domain: str, opset: int
    ) -> tuple[bytes, dict[str, bytes]] | None:
        """The function that stands for a node, and its attributes' defaults."""
        node, opset = (
            _parsed(onnx.NodeProto, serialized),
            min(opset, onnx.defs.onnx_opset_version()),
        )
        name = node.op_type
        if opset < 1 or not isinstance(name, str) or not onnx.defs.has(name, opset, domain):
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
            body = self._typed_body(schema, version, node)
        else:
            body = schema.get_function_with_opset_version(version)
        given = {key: attribute.default_value for key, attribute in schema.attributes.items()}
        defaults = {key: each.SerializeToString() for key, each in given.items() if each.type}
        return (body, defaults) if body else None

    def _typed_body(self, schema: Any, version: int, node: Any) -> bytes | None:
        """The body of an op that ONNX writes anew for each node's attributes and input types."""
        types = [self._types.get(name) if name else b"" for name in node.input]
        if None in types:
            return None
        try:
            # ONNX's builders trust the node, so it must be checked first.
            context = onnx.checker.C.CheckerContext()
            context.ir_version = self._model.ir_version
            context.opset_imports = {
                "" if entry.domain == "ai.onnx" else entry.domain: entry.version
                for entry in self._model.opset_import
            }
            if not any(attribute.HasField("g") for attribute in node.attribute):
                onnx.checker.check_node(node, context)
            build = schema.get_context_dependent_function_with_opset_version
            return bytes(build(version, node.SerializeToString(), types))
        except Exception as error:
            raise ModelError(printable(f"{node.op_type} node {node.name!r}: {error}")) from None

    @cached_property
    def _model(self) -> Any:
        return _parsed(onnx.ModelProto, self._read())

    @cached_property
    def _types(self) -> dict[str, bytes]:
        """The serialized TypeProto of each value for which ONNX can infer one."""
        try:
            main = onnx.shape_inference.infer_shapes(self._model).graph
        except Exception:  # What the model declares may still be enough.
            main = self._model.graph
        types = {}
        for graph in _graphs_in(main):
            for tensor in graph.initializer:
                kind = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
                types[tensor.name] = kind.SerializeToString()
            for info in (*graph.output, *graph.value_info, *graph.input):
                if info.type.WhichOneof("value"):
                    types[info.name] = info.type.SerializeToString()
        return types


def _parsed(kind: Any, serialized: bytes) -> Any:
    """Protobuf also looks at the fields that a session skips."""
    try:
        return kind.FromString(serialized)
    except Exception as error:
        raise ModelError(printable(f"the model is corrupt: {error}")) from None


def _graphs_in(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs_in(attribute.g)
