"""Removes work that changes no bit of any result."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.patterns._pointwise import POINTWISE_OPS, RIGID_OPS
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.fusion.subgraph import ROW_REDUCTIONS
from ms_dispatch.graph import Node, Value, constant_of, items_of, same_shape
from ms_dispatch.opdef.rules import frozen, ints

#: The operand that leaves the other as it is. Adding +0.0 would turn -0.0 into +0.0.
_NEUTRAL = {
    "Add": -0.0,
    "Sub": 0.0,
    "Mul": 1,
    "Div": 1,
    "Pow": 1,
    "Max": -math.inf,
    "Min": math.inf,
    "And": True,
    "Or": False,
}
_ONE_SIDED = ("Sub", "Div", "Pow")
_SHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand")
#: Larger constants are told apart by identity.
_MAX_COMPARED = 16


def _unchanged(g: Editor, node: Node, x: Value | None) -> Value | None:
    """`x`, if it has the type and shape of the node's result."""
    before, after = g.spec(x), g.spec(node.outputs[0])
    return x if before.dtype == after.dtype and same_shape(before.shape, after.shape) else None


@rewrite("Cast", *_SHAPING, stage=Stage.SIMPLIFY, priority=20)
def drop_conversion_to_same(g: Editor, node: Node) -> Value | None:
    return _unchanged(g, node, node.inputs[0])


@rewrite("Slice", stage=Stage.SIMPLIFY, priority=20)
def drop_whole_slice(g: Editor, node: Node) -> Value | None:
    steps = node.inputs[4] if len(node.inputs) > 4 else None
    if steps is not None and any(step != 1 for step in ints(g.spec(steps))):
        return None
    return _unchanged(g, node, node.inputs[0])


@rewrite(*_NEUTRAL, stage=Stage.SIMPLIFY, priority=20)
def drop_neutral_operand(g: Editor, node: Node) -> Value | None:
    if len(node.inputs) != 2:
        return None
    neutral = _NEUTRAL[node.op]
    for x, other in (node.inputs, node.inputs[::-1])[: 1 if node.op in _ONE_SIDED else 2]:
        number = g.scalar(other)
        is_float = isinstance(number, float)
        if number == neutral and (not is_float or frozen(number) == frozen(float(neutral))):
            return _unchanged(g, node, x)
    return None


@rewrite("Neg", "Not", "BitwiseNot", stage=Stage.SIMPLIFY, priority=20)
def drop_double_negation(g: Editor, node: Node) -> Value | None:
    first = g.producer(node.inputs[0], node.op)
    return first and first.inputs[0]


@rewrite(*POINTWISE_OPS - RIGID_OPS, stage=Stage.SIMPLIFY, priority=10)
def expand_afterwards(g: Editor, node: Node) -> Value | None:
    """A pointwise op broadcasts by itself, and is cheaper on what has not been expanded."""
    expands = [g.producer(value, "Expand") for value in node.inputs] if "Expand" in g.ops else []
    if not any(expands):
        return None
    inputs = [e.inputs[0] if e else value for e, value in zip(expands, node.inputs, strict=True)]
    result: Value = g.add(node.op, *inputs, **node.attributes)
    shape = list(g.spec(node.outputs[0]).shape)
    return _unchanged(g, node, result) or g.add("Expand", result, shape)


@rewrite(*POINTWISE_OPS, *ROW_REDUCTIONS, *_SHAPING, "Slice", "Transpose", stage=Stage.SIMPLIFY)
def share_common_subexpression(g: Editor, node: Node) -> Value | None:
    key = (
        node.op,
        frozen(node.attributes),
        *map(_identity, node.inputs),
    )
    earlier: Value | None = g.memo.get(key)
    if g.producer(earlier):
        return earlier
    g.memo[key] = node.outputs[0]
    return None


def _identity(value: Value | None) -> Hashable:
    spec: Any = value and value.spec
    if spec and constant_of(spec) is not None and spec.size <= _MAX_COMPARED:
        return frozen(spec.value)
    if spec and (items := items_of(spec)) is not None:
        return spec.dtype, spec.shape, frozen(items.ravel().tolist())
    return value
