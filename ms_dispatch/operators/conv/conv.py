"""Conv, and its form with an epilogue."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.joins import image_output
from ms_dispatch.lowering.weights import with_adjacent_channels
from ms_dispatch.lowering.window import (
    Ints,
    WindowAxis,
    at_spatial,
    each_tap,
    window_axes_of,
)
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import widen_half_inputs, widened
from ms_dispatch.operators.conv._convolve import Convolution, Emit
from ms_dispatch.operators.conv._filters import (
    check_bias,
    check_filters,
    fixed_filters,
    fused_shape,
)
from ms_dispatch.operators.conv._kernels import ConvKernels
from ms_dispatch.operators.conv._layer import Layer, layer_of
from ms_dispatch.program import Tensor

_WINDOW = ("auto_pad", "dilations", "group", "pads", "strides")


def conv_axes(
    x: Shaped, w: Shaped, *, group: int = 1, kernel_shape: Ints = None, **window: Any
) -> tuple[WindowAxis, ...]:
    """How the filters `w` move over `x`, once both are found to fit the attributes."""
    check_filters(x, w, group, kernel_shape)
    if x.shape[1] != w.shape[1] * group:
        raise ShapeError(
            f"in {group} group(s), the channels of {describe(x.shape, w.shape)} differ"
        )
    return window_axes_of(x.shape, w.shape[2:], **window)


def conv_shape(x: Shaped, w: Shaped, b: Shaped | None = None, **attributes: Any) -> Spec:
    slides = conv_axes(x, w, **attributes)
    check_bias(b, w.shape[0])
    return Spec(x.dtype, (x.shape[0], w.shape[0], *(slide.outputs for slide in slides)))


def conv_settings(x: Any, w: Any, *others: Any, **attributes: Any) -> tuple[WindowAxis, ...]:
    """A window, however its attributes spell it. The groups follow from the shapes."""
    return conv_axes(x, w, **{name: attributes[name] for name in _WINDOW if name in attributes})


def _layers(x: Shaped, w: Shaped, **attributes: Any) -> list[Layer]:
    slides = conv_axes(x, w, **attributes)
    return [layer_of(x.shape, slides, attributes.get("group", 1), int(w.shape[0]))]


@operator("Conv", shape=conv_shape, settings=conv_settings)
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Slides the filters `w` (M, C / group, ...) over `x` (N, C, ...), and adds the bias `b`."""
    window = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    slides = conv_axes(x, w, group=group, kernel_shape=kernel_shape, **window)
    check_bias(b, w.shape[0])
    sizes = [int(slide.outputs) for slide in slides]
    filters = widened(w).reshape(group, w.shape[0] // group, *w.shape[1:])
    sums = np.zeros((len(x), *filters.shape[:2], prod(sizes)), filters.dtype)
    with np.errstate(all="ignore"):
        for index, inputs in each_tap(widened(x), slides):
            by_group = inputs.reshape(len(x), group, w.shape[1], prod(sizes))
            sums += at_spatial(filters, index) @ by_group
        sums = sums.reshape(len(x), len(w), *sizes)
        return UNCHANGED.apply(sums, bias=None if b is None else widened(b), axis=1).astype(x.dtype)


widen_half_inputs(conv)


def lower_conv(
    algorithm: Emit,
    ctx: LoweringContext,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return lower_fused_conv(algorithm, ctx, x, w, None, b, **attributes)


@operator("ms_dispatch::FusedConv", shape=fused_shape(conv_shape), origin="Conv")
def fused_conv(
    x: Array,
    w: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    epilogue: Epilogue = UNCHANGED,
    **attributes: Any,
) -> Array:
    """A Conv of these attributes, and then the epilogue."""
    return epilogue.apply(conv(x, w, **attributes), scale, bias, residual, axis=1)


def lower_fused_conv(
    algorithm: Emit,
    ctx: LoweringContext,
    x: Tensor,
    w: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    epilogue: Epilogue = UNCHANGED,
    **attributes: Any,
) -> Tensor:
    slides = conv_axes(x, w, **attributes)
    y = image_output(ctx)
    Convolution(
        x=x,
        filters=fixed_filters(w),
        y=y,
        slides=slides,
        groups=attributes.get("group", 1),
        scale=scale and ctx.dense(scale),
        bias=bias and ctx.dense(bias),
        residual=residual and with_adjacent_channels(ctx, residual),
        epilogue=epilogue,
    ).emit(ctx, algorithm)
    return y


_kernels = ConvKernels("conv", _layers)
_kernels.register(conv, lower_conv)
_kernels.register(fused_conv, lower_fused_conv)
