"""Pools of 8-bit numbers, with the attributes of ONNX's. One without `kernel_shape` is global."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ms_dispatch.graph import Array, Spec
from ms_dispatch.graph.dtypes import dtype_of, number_of
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.lowering.window import Ints, WindowAxis
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.conv.pool import average_pool, max_pool, pool_axes
from ms_dispatch.operators.quantized.integer import BYTE_TYPES
from ms_dispatch.operators.quantized.integer_conv import upright
from ms_dispatch.operators.quantized.integer_layers import Target, take_record
from ms_dispatch.program import Tensor


class Pooling(NamedTuple):
    """The attributes of either pool."""

    slides: tuple[WindowAxis, ...]
    target: Target
    x_zero: int
    scale: float
    counts_padding: int

    @classmethod
    def of(
        cls,
        x: Any,
        *,
        kernel_shape: Ints = None,
        x_zero: int = 0,
        scale: float = 1.0,
        count_include_pad: int = 0,
        **attributes: Any,
    ) -> Pooling:
        attributes.setdefault("to", number_of(x.dtype))
        target = take_record(Target, attributes)
        if kernel_shape is None:
            slides = tuple(WindowAxis(1, size) for size in x.shape[2:])
        else:
            slides = pool_axes(x, kernel_shape=kernel_shape, **attributes)
        return cls(slides, target, x_zero, scale, count_include_pad)


def _pool_shape(x: Spec, **attributes: Any) -> Spec:
    pooling = Pooling.of(x, **attributes)
    return Spec(dtype_of(pooling.target.to), (*x.shape[:2], *(s.outputs for s in pooling.slides)))


@operator("ms_dispatch::IntegerAveragePool", shape=_pool_shape)
def integer_average_pool(x: Array, *, x_zero: int, scale: float, **window: Any) -> Array:
    """The averages of `x - x_zero`, times `scale`, as the Target among the attributes."""
    target = take_record(Target, window)
    window.setdefault("kernel_shape", x.shape[2:])
    return target.quantized(average_pool(x.astype(np.float64) - x_zero, **window) * scale)


@operator("ms_dispatch::IntegerMaxPool", shape=_pool_shape)
def integer_max_pool(x: Array, **window: Any) -> Array:
    """MaxPool, on the kernels for quantised data."""
    result: Array = max_pool(x, **window)
    return result


def pooled_images(ctx: LoweringContext, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and dense [image, row, column, channel] views of `x` and of it."""
    order = channels_last(x.ndim)
    y = ctx.output(order=order)
    source, into = (upright(each).transposed((0, 2, 3, 1)) for each in (ctx.dense(x, order), y))
    return y, source, into


def _is_undilated(x: Shaped, *, dilations: Ints = None, **attributes: Any) -> bool:
    return x.ndim in (3, 4) and all(gap == 1 for gap in dilations or ())


@integer_average_pool.native(*BYTE_TYPES, when=_is_undilated)
@integer_max_pool.native(*BYTE_TYPES, when=_is_undilated)
def lower_integer_pool(ctx: LoweringContext, x: Tensor, **attributes: Any) -> Tensor:
    slides, target, x_zero, scale, counts_padding = Pooling.of(x, **attributes)
    y, source, into = pooled_images(ctx, x)
    params: list[Any] = [
        *target.params,
        ctx.node.op == integer_average_pool.key,
        x_zero,
        scale,
        counts_padding,
    ]
    for slide in (*slides, WindowAxis(1))[:2]:
        params += [slide.kernel, slide.stride, slide.before, slide.after]
    ctx.call("integer_pool", [source], [into], params)
    return y
