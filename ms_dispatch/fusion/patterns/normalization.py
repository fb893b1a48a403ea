"""Layer, RMS and group normalisation, from the ops that exporters and NumPy code spell them with.

A bare normalisation is found first. It then absorbs the scale and the bias that follow it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.fusion.editor import Editor
from ms_dispatch.fusion.patterns._affine import Affine, Precision
from ms_dispatch.fusion.patterns._statistics import (
    Reduction,
    beside_number,
    either_way,
    lines_up,
    mean,
    squared,
    step,
    unexpanded,
)
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Node, Value, same, same_shape

_ROW_NORMS = ("LayerNormalization", "RMSNormalization")


class Spread(NamedTuple):
    """A variance if `is_centred`, and else a mean square; then plus `epsilon`."""

    of: Reduction
    is_centred: bool
    epsilon: float = 0.0


def _centred(g: Editor, value: Any) -> Reduction | None:
    """Recognises `x - mean(x)`."""
    difference = g.producer(value, "Sub")
    if difference is None:
        return None
    centre = unexpanded(g, difference.inputs[1])
    found = mean(g, centre)
    is_centre = found and found.data is difference.inputs[0] and lines_up(g, centre, found, value)
    return found if is_centre else None


def _mean_square(g: Editor, value: Any) -> Reduction | None:
    found = mean(g, value)
    base = squared(g, g.producer(found.data, "Mul", "Pow")) if found else None
    if not (found and base and same_shape(g.spec(base).shape, g.spec(found.data).shape)):
        return None
    return Reduction(base, found.axes)


def _variance_by_moments(g: Editor, value: Any) -> Reduction | None:
    """Recognises `mean(x * x) - mean(x) ** 2`, which Flax keeps from going below zero."""
    bounded = beside_number(g, step(g, value, "Max"))
    difference = step(g, bounded[0] if bounded and bounded[1] == 0 else value, "Sub")
    if difference is None or not same_shape(*(g.spec(each).shape for each in difference.inputs)):
        return None
    found = _mean_square(g, difference.inputs[0])
    centre = squared(g, step(g, difference.inputs[1], "Mul", "Pow"))
    return found if centre and mean(g, centre) == found else None


def _spread(g: Editor, value: Any) -> Spread | None:
    variance, epsilon = beside_number(g, step(g, value, "Add")) or (value, 0.0)
    if found := _mean_square(g, variance):
        centred = _centred(g, found.data)
        if centred and centred.axes == found.axes:
            return Spread(centred, True, epsilon)
        return Spread(found, False, epsilon)
    found = _variance_by_moments(g, variance)
    return Spread(found, True, epsilon) if found else None


def _root_of_spread(g: Editor, value: Any, exponent: float) -> Spread | None:
    """Recognises a spread to the power of `exponent`, which is 0.5 or -0.5."""
    node = step(g, value, "Sqrt", "Pow", "Reciprocal", "Div")
    if node is None:
        return None
    if node.op == "Sqrt":
        return _spread(g, node.inputs[0]) if exponent > 0 else None
    if node.op == "Pow":
        return _spread(g, node.inputs[0]) if g.scalar(node.inputs[1]) == exponent else None
    is_inverse = exponent < 0 and (node.op == "Reciprocal" or g.scalar(node.inputs[0]) == 1)
    return _root_of_spread(g, node.inputs[-1], 0.5) if is_inverse else None


def _factor(g: Editor, value: Any, exponent: float, result: Any) -> Spread | None:
    """As `_root_of_spread`, for a float32 factor that lines up with its data in `result`."""
    value = unexpanded(g, value)
    spread = _root_of_spread(g, value, exponent) if g.spec(value).dtype == np.float32 else None
    return spread if spread and lines_up(g, value, spread.of, result) else None


def _scaled_factor(g: Editor, value: Any, result: Any) -> tuple[Spread, Value | None] | None:
    """An inverse deviation, which TensorFlow and Flax multiply by the scale before the data."""
    if spread := _factor(g, value, -0.5, result):
        return spread, None
    for factor, scale in either_way(g.producer(value, "Mul")):
        if spread := _factor(g, factor, -0.5, result):
            return spread, scale
    return None


def _is_numerator(g: Editor, value: Any, spread: Spread) -> bool:
    return _centred(g, value) == spread.of if spread.is_centred else value is spread.of.data


def _as_row_parameter(g: Editor, parameter: Any, x: Any, order: Any, axis: int) -> Value | None:
    """`parameter` with its axes put in `order`, if it then is the same for all the rows of `x`."""
    own, rank = g.spec(parameter).shape, len(order)
    padded = (1,) * (rank - len(own)) + own
    moved = [padded[at] for at in order]
    sizes = zip(moved[axis:], g.spec(x).shape[axis:], strict=True)
    fits = all(same(dim, 1) for dim in moved[:axis]) and all(
        same(a, 1) or same(a, b) for a, b in sizes
    )
    if len(own) > rank or not fits:
        return None
    moving = [at for at in order if not same(padded[at], 1)]
    if moving != sorted(moving):
        return None
    result: Value = g.add("Reshape", parameter, moved[axis:], allowzero=1)
    return result


def _transposed(g: Editor, x: Any, order: Any) -> Any:
    return x if list(order) == sorted(order) else g.add("Transpose", x, perm=tuple(order))


def _inverse(order: Any) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _normalized(g: Editor, spread: Spread, scale: Any = None, bias: Any = None) -> Any:
    """The named op, between Transposes (which cost nothing) if its axes are not the last."""
    x, axes = spread.of
    order = [*(at for at in range(g.spec(x).ndim) if at not in axes), *axes]
    x, axis = _transposed(g, x, order), len(order) - len(axes)
    given = (scale, bias) if spread.is_centred else (scale,)
    parameters = [each and _as_row_parameter(g, each, x, order, axis) for each in given]
    op = "LayerNormalization" if spread.is_centred else "RMSNormalization"
    is_absorbed = all(bool(a) == bool(b) for a, b in zip(given, parameters, strict=True))
    y = g.add(op, x, *(parameters if is_absorbed else ()), axis=axis, epsilon=float(spread.epsilon))
    y = _transposed(g, y, _inverse(order))
    if not is_absorbed:
        y = g.add("Mul", y, scale) if scale else y
        y = g.add("Add", y, bias) if bias else y
    return y


@rewrite("Div", stage=Stage.NAMED, priority=30)
def norm_by_division(g: Editor, node: Node) -> Value | None:
    spread = _factor(g, node.inputs[1], 0.5, node.outputs[0])
    return _normalized(g, spread) if spread and _is_numerator(g, node.inputs[0], spread) else None


@rewrite("Mul", stage=Stage.NAMED, priority=30)
def norm_by_reciprocal(g: Editor, node: Node) -> Value | None:
    for numerator, factor in either_way(node):
        match = _scaled_factor(g, factor, node.outputs[0])
        if match and _is_numerator(g, numerator, match[0]):
            return _normalized(g, *match)
    return None


@rewrite("Add", stage=Stage.NAMED, priority=30)
def norm_as_batch_normalization(g: Editor, node: Node) -> Value | None:
    """TensorFlow's `x * factor + (bias - mean * factor)`."""
    result = node.outputs[0]
    for product, offset in either_way(node):
        difference = g.producer(offset, "Sub")
        shift = g.producer(difference.inputs[1], "Mul") if difference else None
        for centre, factor in either_way(shift):
            match = _scaled_factor(g, factor, result)
            if not (match and difference and match[0].is_centred):
                continue
            spread, scale = match
            is_centre = mean(g, centre) == spread.of and lines_up(g, centre, spread.of, result)
            if is_centre and (spread.of.data, factor) in either_way(g.producer(product, "Mul")):
                return _normalized(g, spread, scale, difference.inputs[0])
    return None


@rewrite("Mul", "Add", stage=Stage.NAMED, priority=20)
def absorb_row_parameter(g: Editor, node: Node) -> Value | None:
    """Gives a normalisation the scale, and then the bias, that it lacks."""
    for value, parameter in either_way(node):
        transpose = g.sole_producer(value, "Transpose")
        norm = g.sole_producer(transpose.inputs[0] if transpose else value, *_ROW_NORMS)
        if norm is None or len(norm.outputs) > 1 or parameter is value:
            continue
        x, scale, bias = (*norm.inputs, None, None)[:3]
        has_room = scale is None if node.op == "Mul" else norm.op == "LayerNormalization"
        if bias or not has_room:
            continue
        axes = range(g.spec(x).ndim)
        perm = (transpose.attributes.get("perm") or axes[::-1]) if transpose else axes
        perm = [axes[at] for at in perm]
        row = _as_row_parameter(
            g, parameter, x, _inverse(perm), axes[norm.attributes.get("axis", -1)]
        )
        if row is not None:
            parameters = (row,) if node.op == "Mul" else (scale, row)
            return _transposed(g, g.add(norm.op, x, *parameters, **norm.attributes), perm)
    return None


@rewrite("Reshape", stage=Stage.NAMED)
def group_norm_by_instances(g: Editor, node: Node) -> Value | None:
    """PyTorch's InstanceNormalization of (images, groups, the rest), which pins the layout."""
    norm = g.sole_producer(node.inputs[0], "InstanceNormalization")
    grouping = g.producer(norm.inputs[0], "Reshape") if norm else None
    if norm is None or grouping is None:
        return None
    x, grouped = grouping.inputs[0], g.spec(norm.inputs[0]).shape
    shape, parameters = g.spec(x).shape, [g.spec(each).value for each in norm.inputs[1:]]
    if len(shape) < 3 or not same_shape(shape, g.spec(node.outputs[0]).shape):
        return None
    channels, groups = shape[1], grouped[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and same(shape[0], grouped[0])):
        return None
    if channels % groups or any(each is None for each in parameters):
        return None
    scale, bias = (np.repeat(np.asarray(each), channels // groups) for each in parameters)
    return g.add("GroupNormalization", x, scale, bias, num_groups=groups, **norm.attributes)


@rewrite("Mul", "Add", stage=Stage.NAMED, priority=10)
def absorb_channel_parameter(g: Editor, node: Node) -> Value | None:
    """Folds a constant for each channel into the constant scale and bias of a group norm."""
    for value, other in either_way(node):
        norm = g.sole_producer(value, "GroupNormalization", "InstanceNormalization")
        if norm is None:
            continue
        x = norm.inputs[0]
        term, scale, bias = (g.spec(each).value for each in (other, *norm.inputs[1:]))
        if term is None or scale is None or bias is None or not np.isfinite(term).all():
            continue
        per_channel = (1, scale.size, *[1] * (g.spec(x).ndim - 2))
        if (1,) * (len(per_channel) - term.ndim) + term.shape != per_channel:
            continue
        affine = Affine(Precision.ROUNDED, scale, bias)
        if merged := affine.times(term.ravel()) if node.op == "Mul" else affine.plus(term.ravel()):
            return g.add(norm.op, x, merged.scale, merged.bias, **norm.attributes)
    return None
