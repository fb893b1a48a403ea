"""ConvTranspose, and its form with an epilogue.

The outputs whose position has one remainder by the stride, a phase, meet the same taps of the
filter. So each phase is an ordinary convolution, which writes a strided view of the output.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Spec, ceil_div, describe, maximum, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.epilogue import UNCHANGED, Epilogue
from ms_dispatch.lowering.weights import channels_last
from ms_dispatch.lowering.window import (
    Ints,
    WindowAxis,
    at_spatial,
    is_same_padding,
    per_axis,
    split_padding,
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


def spreads_of(
    x: Shaped,
    w: Shaped,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> tuple[WindowAxis, ...]:
    """For each axis: tap t of input i reaches output `i * stride - before + t * dilation`."""
    check_filters(x, w, group, kernel_shape)
    if x.shape[1] != w.shape[0]:
        raise ShapeError(f"the channels of {describe(x.shape, w.shape)} differ")
    rank = x.ndim - 2
    kernels = per_axis("the kernel", [int(size) for size in w.shape[2:]], rank, 1)
    steps = per_axis("strides", strides, rank, 1)
    gaps = per_axis("dilations", dilations, rank, 1)
    extras = per_axis("output_padding", output_padding, rank, 0)
    margins = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
    wanted: tuple[Dim, ...] | None = None
    if is_same_padding(auto_pad):
        wanted = tuple(size * step for size, step in zip(x.shape[2:], steps, strict=True))
    if output_shape:
        wanted = per_axis("output_shape", output_shape[-rank:], rank, 0)
    result = []
    for axis, size in enumerate(x.shape[2:]):
        slide = WindowAxis(0, kernels[axis], steps[axis], gaps[axis], margins[axis])
        full = (size - 1) * slide.stride + slide.span + extras[axis]
        if wanted is None:
            slide = slide._replace(outputs=full - margins[axis] - margins[rank + axis])
        else:
            before, _ = split_padding(maximum(0, full - wanted[axis]), auto_pad)
            slide = slide._replace(outputs=wanted[axis], before=before)
        if slide.outputs < 0:
            raise ShapeError(f"the pads {margins} leave nothing of axis {axis + 2}")
        result.append(slide)
    return tuple(result)


def _conv_transpose_shape(x: Spec, w: Spec, b: Spec | None = None, **attributes: Any) -> Spec:
    sizes = [spread.outputs for spread in spreads_of(x, w, **attributes)]
    channels = w.shape[1] * attributes.get("group", 1)
    check_bias(b, channels)
    return Spec(x.dtype, (x.shape[0], channels, *sizes))


def _settings(
    x: Any, w: Any, *others: Any, epilogue: Epilogue = UNCHANGED, **window: Any
) -> Hashable:
    return window.get("group", 1), spreads_of(x, w, **window)


@operator("ConvTranspose", shape=_conv_transpose_shape, settings=_settings)
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Spreads each element of `x` (N, C, ...) over the filters `w` (C, M / group, ...)."""
    spreads = spreads_of(
        x,
        w,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        output_shape=output_shape,
        pads=pads,
        strides=strides,
    )
    batch, channels, sizes = len(x), w.shape[1] * group, x.shape[2:]
    check_bias(b, channels)
    axes = list(zip(sizes, spreads, strict=True))
    room = [max(size * s.stride + s.span, int(s.before + s.outputs)) for size, s in axes]
    filters = widened(w).reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)
    inputs = widened(x).reshape(batch, group, len(w) // group, prod(sizes))
    sums = np.zeros((batch, channels, *room), filters.dtype)
    with np.errstate(all="ignore"):
        for index in np.ndindex(*w.shape[2:]):
            box = [
                slice(tap * s.dilation, tap * s.dilation + size * s.stride, s.stride)
                for tap, (size, s) in zip(index, axes, strict=True)
            ]
            reached = at_spatial(sums, box)
            reached += (at_spatial(filters, index) @ inputs).reshape(batch, channels, *sizes)
        sums = at_spatial(sums, (slice(s.before, s.before + s.outputs) for s in spreads))
        return UNCHANGED.apply(sums, bias=None if b is None else widened(b), axis=1).astype(x.dtype)


widen_half_inputs(conv_transpose)


def lower_conv_transpose(
    algorithm: Emit,
    ctx: LoweringContext,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return lower_fused_conv_transpose(algorithm, ctx, x, w, None, b, **attributes)


@operator(
    "ms_dispatch::FusedConvTranspose",
    shape=fused_shape(_conv_transpose_shape),
    origin="ConvTranspose",
)
def fused_conv_transpose(
    x: Array,
    w: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    epilogue: Epilogue = UNCHANGED,
    **attributes: Any,
) -> Array:
    """A ConvTranspose of these attributes, and then the epilogue."""
    return epilogue.apply(conv_transpose(x, w, **attributes), scale, bias, residual, axis=1)


@dataclass(frozen=True, slots=True)
class _Phases:
    """`count` neighbouring phases of one axis that slide alike, from phase `first` on."""

    first: int
    count: int
    slide: WindowAxis
    #: The first phase's taps, in the order of the inputs that they meet. Each next phase's are
    #: one further on.
    taps: range


def _phases(spread: WindowAxis, joins: bool) -> list[_Phases]:
    stride, dilation, before = spread.stride, spread.dilation, int(spread.before)
    taps_of: dict[int, range] = {}
    period = stride // gcd(stride, dilation)
    for tap in range(min(period, spread.kernel)):
        taps_of[(tap * dilation - before) % stride] = range(tap, spread.kernel, period)[::-1]
    runs: list[_Phases] = []
    for phase in range(min(stride, spread.outputs) if isinstance(spread.outputs, int) else stride):
        taps = taps_of.get(phase, range(0))
        pad = (taps[0] * dilation - before - phase) // stride if taps else 0
        outputs = ceil_div(spread.outputs - phase, stride)
        slide = WindowAxis(outputs, len(taps), 1, period * dilation // stride, pad)
        if joins and runs and _continues(runs[-1], slide, taps):
            runs[-1] = replace(runs[-1], count=runs[-1].count + 1)
        else:
            runs.append(_Phases(phase, 1, slide, taps))
    return runs


def _continues(run: _Phases, slide: WindowAxis, taps: range) -> bool:
    return (
        same(run.slide.outputs, slide.outputs)
        and run.slide.before == slide.before
        and [tap + run.count for tap in run.taps] == list(taps)
    )


def _each_convolution(spreads: Sequence[WindowAxis], groups: int) -> Iterator[tuple[_Phases, ...]]:
    outer_phases = [_phases(spread, joins=False) for spread in spreads[:-1]]
    return product(*outer_phases, _phases(spreads[-1], joins=groups == 1))


def _layers(x: Shaped, w: Shaped, **attributes: Any) -> list[Layer]:
    spreads, groups = spreads_of(x, w, **attributes), attributes.get("group", 1)
    layers = []
    for phases in _each_convolution(spreads, groups):
        filters = phases[-1].count * groups * int(w.shape[1])
        layers.append(layer_of(x.shape, [each.slide for each in phases], groups, filters))
    # The outputs of one phase among several are not evenly spaced.
    return layers if len(layers) == 1 else [each._replace(is_pixelwise=False) for each in layers]


def _phase_filters(
    ctx: LoweringContext, w: Tensor, groups: int, phases: Sequence[_Phases]
) -> Tensor:
    """The filters of a convolution whose output channels are (phase of the last axis, channel)."""
    inputs, outputs, count = w.shape[0] // groups, w.shape[1], phases[-1].count
    column_step = w.strides[-1]
    for axis, each in enumerate(phases, 2):
        w = w.sliced(axis, each.taps.start, len(each.taps), each.taps.step)
    parts = w.view(
        (count, groups, outputs, inputs, *w.shape[2:]),
        (column_step, inputs * w.strides[0], w.strides[1], w.strides[0], *w.strides[2:]),
    )
    return ctx.reshape(parts, (count * groups * outputs, inputs, *w.shape[2:]))


def _phase_view(y: Tensor, spreads: Sequence[WindowAxis], phases: Sequence[_Phases]) -> Tensor:
    """The outputs of these phases. In dense channels-last `y`, joined ones are more channels."""
    for axis, (spread, each) in enumerate(zip(spreads, phases, strict=True), 2):
        y = y.sliced(axis, each.first, each.slide.outputs, spread.stride)
    return y.view((y.shape[0], phases[-1].count * y.shape[1], *y.shape[2:]), y.strides)


def _repeated(ctx: LoweringContext, vector: Tensor, count: int) -> Tensor:
    return ctx.dense(ctx.reshape(vector.broadcast_to((count, vector.size)), [count * vector.size]))


def lower_fused_conv_transpose(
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
    spreads = spreads_of(x, w, **attributes)
    groups, order = attributes.get("group", 1), channels_last(x.ndim)
    w, y = fixed_filters(w), ctx.output(order=order)
    residual = residual and ctx.dense(residual, order)
    for phases in _each_convolution(spreads, groups):
        Convolution(
            x=x,
            filters=_phase_filters(ctx, w, groups, phases),
            y=_phase_view(y, spreads, phases),
            slides=tuple(each.slide for each in phases),
            groups=groups,
            scale=scale and _repeated(ctx, scale, phases[-1].count),
            bias=bias and _repeated(ctx, bias, phases[-1].count),
            residual=residual and _phase_view(residual, spreads, phases),
            epilogue=epilogue,
        ).emit(ctx, algorithm)
    return y


_kernels = ConvKernels("conv_transpose", _layers, is_transposed=True)
_kernels.register(conv_transpose, lower_conv_transpose)
_kernels.register(fused_conv_transpose, lower_fused_conv_transpose)
