"""Turns a list that a loop only appends to into a scan output, which no trip copies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ms_dispatch.graph import Array, Graph, Node, NodeOrigin, Spec, Value, constant_spec, same_shape
from ms_dispatch.graph.traced import APPEND

#: A Loop's inputs, and its body's, that come before the carried ones.
_LOOP_HEAD = 2


def add_node(nodes: list[Node], op: str, *inputs: Value, **attributes: object) -> Value:
    result = Value()
    nodes.append(Node(op, [*inputs], [result], attributes, origin=NodeOrigin.SYNTHETIC))
    return result


def _constant(content: Array) -> Value:
    return Value(spec=constant_spec(content))


def integers(content: object) -> Value:
    return _constant(np.array(content, np.int64))


class _Item(NamedTuple):
    """What a trip appends, and whether it does. A `flag` of None says always."""

    row: Value
    flag: Value | None


def gather_appends(loop: Node, types: Mapping[Value, Spec]) -> list[Node]:
    """The loop, which is changed, and the nodes that then put its lists together."""
    body, nodes = loop.attributes["body"], [loop]
    for at in reversed(range(len(loop.outputs))):
        before, after = body.inputs[_LOOP_HEAD + at], body.outputs[1 + at]
        grows = before in types and not same_shape(types[before].shape, types[after].shape)
        if not grows or not _only_appends(body, before, after):
            continue
        spec = types[after]
        is_fixed = all(isinstance(dim, int) for dim in spec.shape[1:])
        if not is_fixed and _writer(body, after).op != APPEND:
            continue
        filler = np.zeros(spec.shape[1:] if is_fixed else (), spec.dtype)
        item = _take_item(body, before, after, _constant(filler))
        initial, result = loop.inputs.pop(_LOOP_HEAD + at), loop.outputs.pop(at)
        assert initial is not None
        del body.inputs[_LOOP_HEAD + at], body.outputs[1 + at]
        body.outputs += filter(None, item)
        rows, flags = Value(), item.flag and Value()
        loop.outputs += filter(None, (rows, flags))
        if flags is not None:
            rows = add_node(nodes, "Compress", rows, flags, axis=0)
        is_empty = initial.spec is not None and initial.spec.shape[0] == 0
        add_node(nodes, "Concat", *([] if is_empty else [initial]), rows, axis=0)
        nodes[-1].outputs = [result]
    return nodes


def _writer(graph: Graph, value: Value) -> Node:
    return next(node for node in graph.nodes if value in node.outputs)


def _only_appends(graph: Graph, before: Value, after: Value) -> bool:
    """Whether `after` is `before` with at most one more row, and nothing else reads either."""
    reads = Counter((*graph.outputs, *(x for node in graph.nodes for x in set(node.reads()))))
    if reads[before] != 1 or reads[after] != 1:
        return False
    if after is before:
        return True
    for node in graph.nodes:
        if after in node.outputs and node.op == "If":
            at = node.outputs.index(after)
            return all(_only_appends(side, before, side.outputs[at]) for side in node.subgraphs())
        if after in node.outputs:
            return node.op == APPEND and node.inputs[0] is before
    return False


def _take_item(graph: Graph, before: Value, after: Value, filler: Value) -> _Item:
    """Removes the list from a graph that `_only_appends` to it."""
    if before in graph.captures:
        graph.captures.remove(before)
    if after is before:
        return _Item(filler, _constant(np.array(False)))
    node = _writer(graph, after)
    if node.op == APPEND:
        graph.nodes.remove(node)
        assert node.inputs[1] is not None
        return _Item(node.inputs[1], None)
    at, item = node.outputs.index(after), _Item(Value(), Value())
    for side in node.subgraphs():
        row, flag = _take_item(side, before, side.outputs.pop(at), filler)
        side.outputs += [row, flag or _constant(np.array(True))]
    del node.outputs[at]
    node.outputs += item
    return item
