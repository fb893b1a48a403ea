"""The bodies that stand in for ops: a model's own functions, and those in ONNX's schemas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ms_dispatch.dispatch.locks import cached_property
from ms_dispatch.errors import ModelError
from ms_dispatch.importer.limits import MAX_NESTING, MAX_NODES
from ms_dispatch.importer.messages import (
    AttributeProto,
    FunctionProto,
    ModelProto,
    NodeProto,
    domain_of,
)
from ms_dispatch.importer.wire import decode

if TYPE_CHECKING:
    from ms_dispatch.importer.standard import StandardBodies

_Key = tuple[str, str, str]


class Body(NamedTuple):
    """A FunctionProto, and the AttributeProtos that apply where a call gives none."""

    function: FunctionProto
    defaults: dict[str, AttributeProto]
    #: Whether the model defines it, so that its nodes' names mean something to the user.
    local: bool


class Functions:
    """Finds the body for a node of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._local = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[_Key, int] = {}
        if self._local and self._size(model.graph.node, ()) > MAX_NODES:
            raise ModelError(f"the model's functions expand to over {MAX_NODES:,} nodes, the limit")

    def body(self, node: NodeProto, opset: int) -> Body | None:
        function = self._local.get(_callee(node))
        if function is not None:
            return Body(function, {a.name: a for a in function.attribute_proto}, local=True)
        domain = domain_of(node)
        if domain and not domain.startswith("ai.onnx"):
            return None
        found = self._standard.find(node.span.copy(), domain, opset)
        if found is None:
            return None
        body, defaults = found
        attributes = {name: decode(AttributeProto, each) for name, each in defaults.items()}
        return Body(decode(FunctionProto, body), attributes, local=False)

    @cached_property
    def _standard(self) -> StandardBodies:
        from ms_dispatch.importer.standard import StandardBodies

        return StandardBodies(self._model.span.copy)

    def _size(self, nodes: Sequence[NodeProto], callers: tuple[_Key, ...]) -> int:
        """How many nodes these become. Counting first refuses an explosion before it is built."""
        total = 0
        for node in _nested_nodes(nodes):
            key = _callee(node)
            if key in callers:
                cycle = " -> ".join(name for _, name, _ in (*callers, key))
                raise ModelError(f"function {node.op_type!r} calls itself: {cycle}")
            if key in self._local and key not in self._sizes:
                if len(callers) >= MAX_NESTING:
                    raise ModelError(f"functions are nested beyond the limit of {MAX_NESTING}")
                self._sizes[key] = self._size(self._local[key].node, (*callers, key))
            total += 1 + self._sizes.get(key, 0)
        return total


def _callee(node: NodeProto) -> _Key:
    return domain_of(node), node.op_type, node.overload


def _nested_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested_nodes(attribute.g.node)
