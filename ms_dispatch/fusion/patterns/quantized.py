"""Turns convolutions and matrix products of dequantised data into integer ones.

A product first gets a float32 result. It then absorbs what follows it, a node at a time: a scale,
a bias, a clamp, and at last the QuantizeLinear. Dynamic quantisation joins this path at its Cast.
"""

from __future__ import annotations

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.fusion.editor import Editor, is_pinned
from ms_dispatch.fusion.patterns._affine import Affine, Precision, is_moderate, scales_exactly
from ms_dispatch.fusion.quantization import (
    clamp_bounds,
    input_at,
    known_value,
    source_of,
    target_of,
)
from ms_dispatch.fusion.rewriting import Stage, rewrite
from ms_dispatch.graph import Array, Constant, Node, Value, constant_of, same, same_shape

_CONV, _MATMUL = "ms_dispatch::IntegerConv", "ms_dispatch::IntegerMatMul"
#: A longer sum of products could pass the range of int32.
_MAX_TERMS = 2**31 // 255**2
#: The share of a step by which rounding a bias to an integer may move a result.
_MAX_SHIFT = 2.0**-6
#: Trained weights show at least `_MIN_LEVELS` values among their first `_SAMPLE`.
_SAMPLE, _MIN_LEVELS = 4096, 16


class _Product(NamedTuple):
    """An integer product, with the inputs that follow its operands and their zero points."""

    node: Node
    scale: Any
    bias: Any

    @property
    def is_bounded(self) -> bool:
        return "low" in self.node.attributes

    def rebuilt(self, g: Editor, y_zero: Array | None = None, **bounds: float) -> Value:
        operands = [input_at(self.node, index) for index in range(4)]
        attributes = self.node.attributes | bounds
        result: Value = g.add(self.node.op, *operands, self.scale, self.bias, y_zero, **attributes)
        return result


def _float_product(g: Editor, value: Value | None) -> _Product | None:
    node = g.sole_producer(value, _CONV, _MATMUL)
    if node is None or g.spec(value).dtype != np.float32:
        return None
    return _Product(node, node.inputs[4], input_at(node, 5))


def _affine_of(g: Editor, product: _Product) -> Affine | None:
    """Its scale and bias, if the bias is constant. A scale that only a run knows counts as 1."""
    scale, bias = known_value(g, product.scale), known_value(g, product.bias)
    if bias is None and product.bias is not None:
        return None
    weights = constant_of(g.spec(product.node.inputs[1]))
    is_trained = weights and weights.derive("has many levels", lambda: _has_many_levels(weights))
    # The sums are exact, so only their product with the scale can be rounded.
    is_rounded = is_trained and (scale is None or not scales_exactly(scale))
    precision = Precision.ROUNDED if is_rounded else Precision.EXACT
    return Affine(precision, np.ones((), np.float32) if scale is None else scale, bias)


def _has_many_levels(weights: Constant) -> bool:
    return len(set(weights.array.flat[:_SAMPLE].tolist())) >= _MIN_LEVELS


def _joint_scale(*scales: Array | float) -> Array | None:
    """The product of the operands' scales, unless it leaves the normal range of float32."""
    exact = prod(np.asarray(each, np.float64) for each in scales)
    limits = np.finfo(np.float32)
    is_normal = (np.abs(exact) >= limits.tiny) & (np.abs(exact) <= limits.max)
    return np.asarray(exact, np.float32) if is_normal.all() else None


def _sum_bounds(g: Editor, product: Node) -> tuple[Array, Array]:
    """The least and the greatest sum of each filter, as far as its operands are known."""
    x, w = (g.spec(each) for each in product.inputs[:2])
    given = [input_at(product, index) for index in (1, 2, 3)]
    weights, x_zero, w_zero = (known_value(g, each) if each else np.zeros(()) for each in given)
    if weights is None or x_zero is None or w_zero is None or (product.op != _CONV and w.ndim != 2):
        return np.asarray(-inf), np.asarray(inf)
    filters = weights.reshape(len(weights), -1) if product.op == _CONV else weights.T
    filters = filters.astype(np.int16) - w_zero.astype(np.int16).reshape(-1, 1)
    positive, negative = filters.clip(0).sum(1, float), filters.clip(None, 0).sum(1, float)
    limits = np.iinfo(x.dtype)
    least, most = limits.min - float(x_zero.item()), limits.max - float(x_zero.item())
    return positive * least + negative * most, positive * most + negative * least


def _beside_the_sums(g: Editor, product: Node, bias: Array) -> Array | None:
    """The nearest bias that no sum takes out of int32.

    A quantiser leaves little room where it shrinks a dead filter's scale until its bias just fits.
    """
    x, w = (g.spec(each) for each in product.inputs[:2])
    terms = prod(w.shape[1:]) if product.op == _CONV else x.shape[-1]
    if not np.isfinite(bias).all():
        return None
    if 255**2 * terms + int(abs(bias).max(initial=0)) < 2**31:
        return bias
    least, most = _sum_bounds(g, product)
    low, high = -(2**31) - least, 2**31 - 1 - most
    return np.asarray(bias.clip(low, high)) if (low <= high).all() else None


def _is_per_filter(g: Editor, product: Node, value: Value | None) -> bool:
    """Whether `value`, set against the product's result, has one element or one a filter."""
    spec, result = g.spec(value), g.spec(product.outputs[0])
    if spec.ndim > result.ndim:
        return False
    if same(spec.size, 1):
        return True
    axis = 1 - result.ndim if product.op == _CONV else -1
    has_filters = g.spec(product.inputs[1]).ndim > 1 and spec.ndim >= -axis
    return has_filters and same(spec.size, spec.shape[axis]) and same(spec.size, result.shape[axis])


def _flat(g: Editor, value: Value | None) -> Any:
    known = known_value(g, value)
    return g.add("Reshape", value, [-1]) if known is None else g.constant(known.reshape(-1))


@rewrite("Conv", stage=Stage.QUANTIZED)
def integer_convolution(g: Editor, node: Node) -> Value | None:
    x, w = source_of(g, node.inputs[0]), source_of(g, node.inputs[1], axis=0)
    if x is None or w is None:
        return None
    scale = _joint_scale(x.scales, w.scales)
    if scale is None or g.spec(w.data).size > _MAX_TERMS * g.spec(w.data).shape[0]:
        return None
    bias = input_at(node, 2) and _flat(g, node.inputs[2])
    inputs = (x.data, w.data, x.zeros, w.zeros, scale, bias)
    result: Value = g.add(_CONV, *inputs, **node.attributes)
    return result


@rewrite("MatMul", "Gemm", stage=Stage.QUANTIZED)
def integer_matrix_product(g: Editor, node: Node) -> Value | None:
    flip_a, flip_b = (node.attributes.get(name, 0) for name in ("transA", "transB"))
    rank = g.spec(node.inputs[1]).ndim
    columns = 0 if flip_b else rank - 1 if rank > 1 else None
    a, b = source_of(g, node.inputs[0]), source_of(g, node.inputs[1], columns)
    if a is None or b is None or g.spec(a.data).shape[0 if flip_a else -1] > _MAX_TERMS:
        return None
    scale = _joint_scale(a.scales, b.scales, node.attributes.get("alpha", 1))
    if scale is None:
        return None
    bias = None
    if input_at(node, 2):
        bias = known_value(g, node.inputs[2])
        if bias is None or (bias.ndim == 2 and len(bias) != 1):
            return None
        bias = bias.reshape(-1) * np.float32(node.attributes.get("beta", 1))
    left = g.add("Transpose", a.data) if flip_a else a.data
    right = g.add("Transpose", b.data) if flip_b else b.data
    result: Value = g.add(_MATMUL, left, right, a.zeros, b.zeros, scale, bias)
    return result


@rewrite("Mul", stage=Stage.QUANTIZED)
def absorb_scale(g: Editor, node: Node) -> Value | None:
    for value, factor in (node.inputs, node.inputs[::-1]):
        cast = g.sole_producer(value, "Cast")
        sums = cast and g.sole_producer(cast.inputs[0], _CONV, _MATMUL)
        if sums and input_at(sums, 4) is None and g.spec(value).dtype == np.float32:
            if _is_per_filter(g, sums, factor):
                return _Product(sums, _flat(g, factor), None).rebuilt(g)
            continue
        product, known = _float_product(g, value), known_value(g, factor)
        if product is None or product.is_bounded or known is None:
            continue
        if not (_is_per_filter(g, product.node, factor) and is_moderate(known)):
            continue
        affine = _affine_of(g, product)
        if merged := affine and affine.times(known.reshape(-1)):
            scale = g.add("Mul", product.scale, known.reshape(-1))
            return product._replace(scale=scale, bias=merged.bias).rebuilt(g)
    return None


@rewrite("Add", stage=Stage.QUANTIZED)
def absorb_bias(g: Editor, node: Node) -> Value | None:
    for value, addend in (node.inputs, node.inputs[::-1]):
        product = _float_product(g, value)
        if product is None or product.is_bounded or not _is_per_filter(g, product.node, addend):
            continue
        if product.bias is None:
            return product._replace(bias=_flat(g, addend)).rebuilt(g)
        affine, known = _affine_of(g, product), known_value(g, addend)
        if affine is None or known is None or not np.isfinite(known).all():
            continue
        if merged := affine.plus(known.reshape(-1)):
            return product._replace(bias=merged.bias).rebuilt(g)
    return None


@rewrite("Relu", "Clip", stage=Stage.QUANTIZED)
def absorb_clamp(g: Editor, node: Node) -> Value | None:
    product = _float_product(g, node.inputs[0])
    bounds = clamp_bounds(g, node) if product else None
    if product is None or product.is_bounded or bounds is None:
        return None
    return product.rebuilt(g, low=bounds[0], high=bounds[1])


@rewrite("QuantizeLinear", stage=Stage.QUANTIZED, priority=10)
def absorb_quantization(g: Editor, node: Node) -> Value | None:
    product, y = _float_product(g, node.inputs[0]), target_of(g, node)
    if product is None or y is None:
        return None
    scale, bias = known_value(g, product.scale), known_value(g, product.bias)
    if scale is None or (bias is None and product.bias is not None):
        return None
    with np.errstate(all="ignore"):
        steps = np.asarray(scale / y.scales)
        if bias is not None:
            exact = bias.astype(np.float64) / scale
            bias = _beside_the_sums(g, product.node, np.rint(exact))
            # Rounding the bias must not move the result.
            # Where sums fall on ties, the least remainder of it decides how they are rounded.
            most_shift = 0 if scales_exactly(steps) else _MAX_SHIFT
            if bias is None or (abs((bias - exact) * steps) > most_shift).any():
                return None
            bias = bias.astype(np.int32)
    if not np.isfinite(steps).all():
        return None
    attributes = product.node.attributes
    bounds = y.bounds(attributes.get("low", -inf), attributes.get("high", inf))
    return _Product(product.node, steps, bias).rebuilt(g, y.zeros, **bounds)


@rewrite("ms_dispatch::IntegerAdd", stage=Stage.EPILOGUE)
def absorb_residual(g: Editor, node: Node) -> Value | None:
    total, given = g.spec(node.outputs[0]), node.attributes
    specs = [g.spec(each) for each in node.inputs]
    if is_pinned(node) or not all(
        each.dtype == total.dtype and same_shape(each.shape, total.shape) for each in specs
    ):
        return None
    for own, other in ((0, 1), (1, 0)):
        conv = g.sole_producer(node.inputs[own], _CONV)
        if conv is None or node.inputs[own] is node.inputs[other]:
            continue
        if g.scalar(conv.inputs[6]) != given["zeros"][own]:
            continue
        result: Value = g.add(
            "ms_dispatch::IntegerConvAdd",
            *conv.inputs,
            node.inputs[other],
            **conv.attributes,
            residual_zero=given["zeros"][other],
            scales=(given["scales"][own], given["scales"][other]),
            sum_zero=given["y_zero"],
            sum_low=given["low"],
            sum_high=given["high"],
        )
        return result
    return None
