"""Recognises a multiplication by a constant number, in whichever way it is spelled."""

from __future__ import annotations

from typing import Any

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.graph import Node, same_shape


def operand_orders(node: Node) -> list[tuple[Any, Any]]:
    """The two inputs of a node, both ways round. Empty where they are one value."""
    first, second = node.inputs
    return [] if first is second else [(first, second), (second, first)]


def unscaled(g: Editor, value: Any, most: float) -> tuple[Any, float]:
    """`x` and a factor whose product is `value`, through the nodes that nothing else reads.

    The factor's size lies between `1 / most` and `most`.
    """
    factor = 1.0
    while node := g.sole_producer(value, "Mul", "Div"):
        orders = operand_orders(node)[: 2 if node.op == "Mul" else 1]
        x, number = next(((x, g.scalar(c)) for x, c in orders if g.scalar(c)), (None, None))
        if x is None or number is None or not same_shape(x.spec.shape, value.spec.shape):
            break
        combined = factor * number if node.op == "Mul" else factor / number
        if not 1 / most <= abs(combined) <= most:
            break
        value, factor = x, combined
    return value, factor
