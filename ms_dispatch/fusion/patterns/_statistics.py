"""Recognises reductions of a tensor, however an exporter reshaped and rescaled them.

A statistic has one element for each position on the axes that were kept. Every step that is
looked through here keeps the number of elements, and so their order.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import isclose, prod
from typing import Any, NamedTuple

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.subgraph import RESHAPES
from ms_dispatch.graph import Node, Value, same, same_shape
from ms_dispatch.opdef.rules import reduced_axes
from ms_dispatch.operators.reduction.reduce import Axes

_SHAPING = (*RESHAPES, "Identity", "Expand")


class Reduction(NamedTuple):
    """What a statistic was taken of, and along which axes."""

    data: Value
    axes: Axes


def either_way(node: Node | None) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative node, in both orders."""
    if node is not None and len(node.inputs) == 2:
        first, second = node.inputs
        yield from ((first, second), (second, first))


def step(g: Editor, value: Any, *ops: str) -> Node | None:
    """The node of one of `ops` that computes a statistic, behind any reshaping."""
    while node := g.producer(value, *_SHAPING):
        if not same(g.spec(node.inputs[0]).size, g.spec(value).size):
            return None
        value = node.inputs[0]
    return g.producer(value, *ops)


def beside_number(g: Editor, node: Node | None) -> tuple[Value, float] | None:
    """The operands of a commutative node, where one of them is a single number."""
    pairs = ((other, g.scalar(number)) for other, number in either_way(node))
    return next((pair for pair in pairs if pair[1] is not None), None)


def reduction(g: Editor, value: Any, op: str) -> Reduction | None:
    node = step(g, value, op)
    if node is None:
        return None
    data, listed = (*node.inputs, None)[:2]
    noop = node.attributes.get("noop_with_empty_axes", 0)
    axes = reduced_axes(g.spec(data).ndim, listed and listed.spec, noop)
    return Reduction(data, axes) if data and axes else None


def mean(g: Editor, value: Any) -> Reduction | None:
    """A ReduceMean, or a ReduceSum that is divided by its number of terms."""
    if quotient := step(g, value, "Div"):
        total, divisor = quotient.inputs[0], g.scalar(quotient.inputs[1])
    elif (product := beside_number(g, step(g, value, "Mul"))) and product[1]:
        total, divisor = product[0], 1 / product[1]
    else:
        return reduction(g, value, "ReduceMean")
    found = reduction(g, total, "ReduceSum")
    if found is None or divisor is None:
        return None
    count = prod(g.spec(found.data).shape[axis] for axis in found.axes)
    return found if isinstance(count, int) and isclose(count, divisor, rel_tol=2**-23) else None


def squared(g: Editor, node: Node | None) -> Value | None:
    """What a Mul or a Pow node is the square of."""
    if node is None:
        return None
    base, other = node.inputs
    is_square = other is base if node.op == "Mul" else g.scalar(other) == 2
    return base if is_square else None


def unexpanded(g: Editor, value: Any) -> Any:
    """`value` before an Expand, which broadcasting makes needless."""
    node = g.producer(value, "Expand")
    return node.inputs[0] if node else value


def lines_up(g: Editor, value: Any, of: Reduction, result: Any) -> bool:
    """Whether the statistic `value` meets the very elements that it was taken of, in `result`."""
    shape, own = g.spec(of.data).shape, g.spec(value).shape
    kept = tuple(1 if axis in of.axes else dim for axis, dim in enumerate(shape))
    padded = (1,) * (len(shape) - len(own)) + own
    return same_shape(padded, kept) and same_shape(g.spec(result).shape, shape)
