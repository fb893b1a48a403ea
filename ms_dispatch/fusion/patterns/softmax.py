"""Softmax and LogSoftmax, from the reductions and pointwise ops that spell them out.

Only the form that subtracts the maximum is taken, as the other overflows where Softmax does not.
"""

from __future__ import annotations

from math import inf
from typing import Any

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.patterns._statistics import (
    Reduction,
    beside_number,
    either_way,
    lines_up,
    reduction,
    step,
    unexpanded,
)
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Value


def _below_peak(g: Editor, value: Any) -> Reduction | None:
    """Recognises `x - max(x)` along one axis."""
    difference = g.producer(value, "Sub")
    if difference is None:
        return None
    x, peak = difference.inputs[0], unexpanded(g, difference.inputs[1])
    # JAX bounds the maximum from below by minus infinity.
    bounded = beside_number(g, step(g, peak, "Max"))
    found = reduction(g, bounded[0] if bounded and bounded[1] == -inf else peak, "ReduceMax")
    is_peak = found and found.data is x and len(found.axes) == 1 and lines_up(g, peak, found, value)
    return found if is_peak else None


def _summed_powers(g: Editor, total: Any) -> tuple[Node, Reduction] | None:
    """Recognises `sum(exp(x - max(x)))`. Gives the Exp node, and `x` with its axis."""
    summed = reduction(g, total, "ReduceSum")
    powers = g.producer(summed.data, "Exp") if summed else None
    found = _below_peak(g, powers.inputs[0]) if powers else None
    return (powers, found) if summed and powers and found and found.axes == summed.axes else None


def _softmax(g: Editor, node: Node, powers: Any, statistic: Any, total: Any) -> Any:
    match = _summed_powers(g, total)
    if match is None or match[0].outputs[0] is not powers:
        return None
    found = match[1]
    is_aligned = lines_up(g, statistic, found, node.outputs[0])
    return g.add("Softmax", found.data, axis=found.axes[0]) if is_aligned else None


@rewrite("Div", stage=Stage.NAMED)
def softmax_by_division(g: Editor, node: Node) -> Value | None:
    total = unexpanded(g, node.inputs[1])
    return _softmax(g, node, node.inputs[0], total, total)


@rewrite("Mul", stage=Stage.NAMED)
def softmax_by_reciprocal(g: Editor, node: Node) -> Value | None:
    for powers, other in either_way(node):
        factor = unexpanded(g, other)
        if g.producer(powers, "Exp") and (reciprocal := step(g, factor, "Reciprocal")):
            return _softmax(g, node, powers, factor, reciprocal.inputs[0])
    return None


@rewrite("Sub", stage=Stage.NAMED)
def log_softmax(g: Editor, node: Node) -> Value | None:
    shifted, statistic = node.inputs[0], unexpanded(g, node.inputs[1])
    logarithm = step(g, statistic, "Log")
    match = _summed_powers(g, logarithm.inputs[0]) if logarithm else None
    if match is None or match[0].inputs[0] is not shifted:
        return None
    found = match[1]
    is_aligned = lines_up(g, statistic, found, node.outputs[0])
    return g.add("LogSoftmax", found.data, axis=found.axes[0]) if is_aligned else None
