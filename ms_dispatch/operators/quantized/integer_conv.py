"""Convolutions of 8-bit numbers."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec, Value, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.lowering.window import WindowAxis
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.conv.conv import conv, conv_axes, conv_settings
from ms_dispatch.operators.quantized._integer_kernels import register_convolutions
from ms_dispatch.operators.quantized.integer import (
    PARAMETERS,
    Product,
    centred,
    finished,
    per_filter,
    require_bytes,
    result_dtype,
)
from ms_dispatch.operators.quantized.integer_matmul import combined_scale
from ms_dispatch.program import Tensor
from ms_dispatch.storage.builtin import MAX_PLANES


def integer_conv_shape(
    x: Shaped,
    w: Shaped,
    x_zero: Shaped | None = None,
    w_zero: Shaped | None = None,
    scale: Shaped | None = None,
    bias: Shaped | None = None,
    y_zero: Shaped | None = None,
    *,
    low: float = -inf,
    high: float = inf,
    **window: Any,
) -> Spec:
    require_bytes(x, x_zero)
    require_bytes(w, w_zero)
    sizes = [slide.outputs for slide in conv_axes(x, w, **window)]
    if any(each is not None and each.size != 1 for each in (x_zero, y_zero)):
        raise ShapeError("the input and the output have one zero point each")
    if any(each is not None and each.size not in (1, w.shape[0]) for each in (w_zero, scale, bias)):
        raise ShapeError("the weights' scale, zero point and bias have one element or one a filter")
    if bias is not None and bias.dtype != (wanted := "float32" if y_zero is None else "int32"):
        raise InputError(f"the bias must be {wanted}, not {bias.dtype}")
    return Spec(result_dtype(scale, y_zero), (x.shape[0], w.shape[0], *sizes))


@operator(
    "ms_dispatch::IntegerConv",
    shape=integer_conv_shape,
    operands=PARAMETERS,
    settings=conv_settings,
    origin="ConvInteger",
)
def integer_conv(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    y_zero: Array | None = None,
    *,
    low: float = -inf,
    high: float = inf,
    **window: Any,
) -> Array:
    """The convolution that integer.py describes, with the attributes of Conv."""
    integer_conv_shape(x, w, x_zero, w_zero, scale, bias, y_zero, **window)

    def before(axes: int, parameter: Array | None) -> Array | None:
        return None if parameter is None else parameter.reshape(-1, *[1] * axes)

    sums = conv(centred(x, before(0, x_zero)), centred(w, before(w.ndim - 1, w_zero)), **window)
    scale, bias, y_zero = (before(x.ndim - 2, each) for each in (scale, bias, y_zero))
    return finished(sums, scale, bias, y_zero, low, high)


def upright(x: Tensor) -> Tensor:
    """A signal (N, C, L) as an image of one column, since work is split by rows."""
    return x if x.ndim == 4 else x.view((*x.shape, 1), (*x.strides, x.strides[-1]))


def _in_groups(x: Tensor, groups: int, plane: Dim = 1) -> Tensor:
    """An image whose channels lie `plane` apart, as [image, group, row, column, channel]."""
    (batch, channels, *sizes), (outer, _, *steps) = x.shape, x.strides
    channels //= groups
    return x.view((batch, groups, *sizes, channels), (outer, channels * plane, *steps, plane))


def conv_product(
    ctx: LoweringContext,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    low: float = -inf,
    high: float = inf,
    takes_planes: bool = False,
    **window: Any,
) -> tuple[Product, Tensor]:
    """The node as the kernels see it, and its result.

    With `takes_planes`, a picture's few channels may stay in planes, with adjacent columns.
    """
    rows, columns, *_ = (*conv_axes(x, w, **window), WindowAxis(1))
    groups, order = window.get("group", 1), channels_last(x.ndim)
    filters, result = w.shape[0] // groups, ctx.output(order=order)
    is_picture = x.ndim == 4 and w.shape[1] * groups <= MAX_PLANES and same(x.strides[-1], 1)
    if takes_planes and is_picture:
        x = _in_groups(x, groups, x.strides[1])
    else:
        x = _in_groups(upright(ctx.dense(x, order)), groups)
    y = _in_groups(upright(result), groups)
    w = upright(w)
    w = w.view((groups, filters, *w.shape[1:]), (filters * w.strides[0], *w.strides))
    w_zero, scale, bias = (per_filter(ctx, each, groups, filters) for each in (w_zero, scale, bias))
    operands = (x, w.transposed((0, 1, 3, 4, 2)), y, x_zero, w_zero, scale, bias, y_zero)
    return Product(*operands, low, high, rows, columns), result


register_convolutions(integer_conv, conv_product)


@operator("ConvInteger", shape=integer_conv_shape, operands=(1, 2, 3), settings=conv_settings)
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    **window: Any,
) -> Array:
    """The int32 convolution of `x` and `w`, each less its zero point, with Conv's attributes."""
    return integer_conv(x, w, x_zero_point, w_zero_point, **window)


register_convolutions(conv_integer, conv_product)


@conv_integer.expansion
def _expand_conv_integer(g: Builder, *inputs: Value | None, **window: Any) -> Any:
    return g.add(integer_conv.key, *inputs, **window)


def _qlinear_shape(*inputs: Any, **window: Any) -> Spec:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, *_ = (*inputs, None)
    if x_scale.size != 1 or y_scale.size != 1:
        raise ShapeError("the input and the output have one scale each")
    require_bytes(y_zero, None)
    return integer_conv_shape(x, w, x_zero, w_zero, w_scale, bias, y_zero, **window)


@operator("QLinearConv", shape=_qlinear_shape, operands=(1, 3, 4, 5, 6, 7, 8))
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    b: Array | None = None,
    **window: Any,
) -> Array:
    """The convolution of quantised data, quantised, with Conv's attributes."""
    with np.errstate(all="ignore"):
        scale = np.asarray(x_scale.reshape(()) * w_scale / y_scale.reshape(()), np.float32)
    return integer_conv(x, w, x_zero_point, w_zero_point, scale, b, y_zero_point, **window)


@qlinear_conv.expansion
def _expand_qlinear_conv(g: Builder, *inputs: Any, **window: Any) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, *_ = (*inputs, None)
    scale = combined_scale(g, x_scale, w_scale, y_scale)
    return g.add(integer_conv.key, x, w, x_zero, w_zero, scale, bias, y_zero, **window)
