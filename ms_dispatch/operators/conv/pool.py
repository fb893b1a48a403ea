"""The pools, over windows and global."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Spec, Value, describe, hint, maximum, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.joins import image_output
from ms_dispatch.lowering.lines import ANY_LAYOUT, as_lines
from ms_dispatch.lowering.volumes import columns, planes
from ms_dispatch.lowering.weights import channels_last, with_adjacent_channels
from ms_dispatch.lowering.window import (
    Ints,
    WindowAxis,
    as_image,
    each_tap,
    has_one_or_two_axes,
    has_up_to_three_axes,
    image_axes,
    window_axes_of,
    window_params,
)
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import at_least_float32, cast, widen_halves, widened
from ms_dispatch.operators.reduction.reduce import Finish, Fold, reduce_max, reduce_mean
from ms_dispatch.program import Tensor


def pool_axes(
    x: Shaped,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    p: float = 2,
    storage_order: int = 0,
    num_outputs: int = 1,
    **window: Any,
) -> tuple[WindowAxis, ...]:
    """How the window of any pool moves over `x`."""
    slides = window_axes_of(x.shape, kernel_shape, may_overhang=True, **window)
    if any(slide.before >= slide.span or slide.after >= slide.span for slide in slides):
        raise ShapeError(f"the pads must be smaller than the window of {tuple(kernel_shape)}")
    if count_include_pad and any(slide.dilation > 1 for slide in slides):
        return tuple(map(_with_overhang_as_padding, slides, x.shape[2:]))
    return slides


def _with_overhang_as_padding(slide: WindowAxis, size: Dim) -> WindowAxis:
    reach = (slide.outputs - 1) * slide.stride + slide.span - slide.before
    return slide._replace(after=maximum(slide.after, reach - size))


def _pool_shape(x: Spec, **attributes: Any) -> Spec:
    return Spec(x.dtype, (*x.shape[:2], *(s.outputs for s in pool_axes(x, **attributes))))


def _max_pool_shape(
    x: Spec, *, num_outputs: int = 1, **attributes: Any
) -> Spec | tuple[Spec, Spec]:
    y = _pool_shape(x, **attributes)
    return y if num_outputs == 1 else (y, Spec(np.int64, y.shape))


@operator("MaxPool", shape=_max_pool_shape)
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    num_outputs: int = 1,
) -> Array | tuple[Array, Array]:
    """The greatest element of each window, or NaN if any is; as a second output, its flat index."""
    window: dict[str, Any] = {
        "auto_pad": auto_pad,
        "dilations": dilations,
        "pads": pads,
        "strides": strides,
    }
    slides = pool_axes(x, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **window)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    taps = [inputs for _, inputs in each_tap(widened(x), slides, lowest)]
    y = reduce(np.maximum, taps)
    if num_outputs == 1:
        return y.astype(x.dtype)
    spatial = range(2, x.ndim)
    order = (0, 1, *(reversed(spatial) if storage_order else spatial))
    numbers = np.arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    indices = np.full(y.shape, -1, np.int64)
    for inputs, (_, positions) in zip(taps, each_tap(numbers, slides, -1), strict=True):
        is_greatest = (inputs == y) | (inputs != inputs)
        indices = np.where(is_greatest & (indices < 0), positions, indices)
    return y.astype(x.dtype), indices


@max_pool.expansion
def _max_pool_of_narrow_type(g: Builder, x: Any, **attributes: Any) -> Value | None:
    dtype = x.spec.dtype
    if dtype.itemsize > 2 or not _has_no_indices(x.spec, **attributes):
        return None
    result: Value = cast(g, g.add("MaxPool", cast(g, x, np.float32), **attributes), dtype)
    return result


def _has_no_indices(x: Any, *, num_outputs: int = 1, **attributes: Any) -> bool:
    return num_outputs == 1 and has_up_to_three_axes(x)


def _window_sums(x: Array, slides: Sequence[WindowAxis]) -> Array:
    return reduce(np.add, (inputs for _, inputs in each_tap(x, slides)))


@operator("AveragePool", shape=_pool_shape)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """The mean of each window.

    What `ceil_mode` adds beyond the padding is not counted, as in PyTorch and onnxruntime. PyTorch
    has no dilated form, where ONNX's own tests count it as padding, and so does this.
    """
    window: dict[str, Any] = {
        "auto_pad": auto_pad,
        "dilations": dilations,
        "pads": pads,
        "strides": strides,
    }
    slides = pool_axes(
        x,
        kernel_shape=kernel_shape,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        **window,
    )
    counted = np.ones((1, 1, *x.shape[2:]))
    if count_include_pad:
        margins = [(0, 0), (0, 0), *((int(s.before), int(s.after)) for s in slides)]
        padded = np.pad(counted, margins, constant_values=1)
        counts = _window_sums(padded, [slide._replace(before=0) for slide in slides])
    else:
        counts = _window_sums(counted, slides)
    with np.errstate(all="ignore"):
        means: Array = _window_sums(widened(x), slides) / np.maximum(counts, 1)
    return means.astype(x.dtype)


widen_halves(average_pool)


def _has_kernel(x: Any, **attributes: Any) -> bool:
    return has_one_or_two_axes(x) or _has_no_indices(x, **attributes)


@max_pool.native("float32", when=_has_kernel, layouts=ANY_LAYOUT)
def lower_max_pool(
    ctx: LoweringContext, x: Tensor, *, storage_order: int = 0, **attributes: Any
) -> Tensor | tuple[Tensor, Tensor]:
    if len(ctx.specs) == 1 or ctx.specs[1] is None:
        return _lower_pool(ctx, "max_pool_f32", x, **attributes)
    y, indices = ctx.output(0, x.order), ctx.output(1, x.order)
    params = (*window_params(*image_axes(pool_axes(x, **attributes))), storage_order)
    ctx.call("max_pool_indices_f32", [as_image(x)], [as_image(y), as_image(indices)], params)
    return y, indices


@average_pool.native("float32", when=has_up_to_three_axes, layouts=ANY_LAYOUT)
def lower_average_pool(ctx: LoweringContext, x: Tensor, **attributes: Any) -> Tensor:
    return _lower_pool(ctx, "average_pool_f32", x, **attributes)


def _is_quicker_by_axis(height: Dim, rows: WindowAxis, across: WindowAxis) -> bool:
    """Whether pooling the rows and then the columns reads less than half as much."""
    reads_down = hint(rows.outputs) * rows.kernel
    return 2 * (hint(height) * across.kernel + reads_down) < reads_down * across.kernel


def _lower_pool(ctx: LoweringContext, kernel: str, x: Tensor, **attributes: Any) -> Tensor:
    def pool(image: Tensor, into: Tensor, rows: WindowAxis, across: WindowAxis) -> None:
        counting = (attributes.get("count_include_pad", 0), rows.after, across.after)
        ctx.call(kernel, [image], [into], (*window_params(rows, across), *counting))

    slides, y = pool_axes(x, **attributes), image_output(ctx)
    x = with_adjacent_channels(ctx, x)
    if len(slides) == 1:
        pool(as_image(x), as_image(y), WindowAxis(1), *slides)
    elif len(slides) == 2 and _is_quicker_by_axis(x.shape[2], *slides):
        wide = ctx.allocate(x.dtype, (*x.shape[:3], y.shape[3]), channels_last(4))
        pool(x, wide, WindowAxis(x.shape[2]), slides[1])
        pool(wide, y, slides[0], WindowAxis(y.shape[3]))
    elif len(slides) == 2:
        pool(x, y, *slides)
    else:  # The maximum or mean over a box is that, along the depth, of those over its planes.
        flat = ctx.allocate(x.dtype, (*x.shape[:3], *y.shape[3:]), channels_last(5))
        pool(planes(ctx, x), planes(ctx, flat), *slides[1:])
        pool(columns(ctx, flat), columns(ctx, y), slides[0], WindowAxis(prod(y.shape[3:])))
    return y


@operator("LpPool", shape=_pool_shape)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """The p-norm of each window."""
    window: dict[str, Any] = {
        "auto_pad": auto_pad,
        "dilations": dilations,
        "pads": pads,
        "strides": strides,
    }
    slides = pool_axes(x, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **window)
    with np.errstate(all="ignore"):
        norms: Array = _window_sums(np.abs(widened(x)) ** p, slides) ** (1 / p)
    return norms.astype(x.dtype)


def _norm(g: Builder, x: Any, p: float, add_up: Callable[[Value], Value]) -> Value:
    powers = g.add("Abs", at_least_float32(g, x))
    dtype = powers.spec.dtype
    sums = add_up(g.add("Pow", powers, g.constant(p, dtype)))
    result: Value = cast(g, g.add("Pow", sums, g.constant(1 / p, dtype)), x.spec.dtype)
    return result


@lp_pool.expansion
def _lp_pool_as_average(
    g: Builder, x: Any, *, p: float = 2, ceil_mode: int = 0, **window: Any
) -> Value | None:
    slides = pool_axes(x.spec, ceil_mode=ceil_mode, **window)
    overhangs = any(
        (s.outputs - 1) * s.stride + s.span > s.before + size + s.after
        for s, size in zip(slides, x.spec.shape[2:], strict=True)
    )
    if overhangs:
        return None

    def add_up(powers: Value) -> Any:
        means = g.add("AveragePool", powers, count_include_pad=1, **window)
        return g.add("Mul", means, float(prod(slide.kernel for slide in slides)))

    return _norm(g, x, p, add_up)


def _spatial_axes(x: Shaped) -> Array:
    if x.ndim < 2:
        raise ShapeError(f"{describe(x.shape)} has no channel axis")
    return np.arange(2, x.ndim)


def _global_pool_shape(x: Spec, *, p: float = 2) -> Spec:
    return Spec(x.dtype, (*x.shape[:2], *[1] * len(_spatial_axes(x))))


@operator("GlobalAveragePool", shape=_global_pool_shape)
def global_average_pool(x: Array) -> Array:
    """The mean of each channel."""
    means: Array = reduce_mean(x, _spatial_axes(x), noop_with_empty_axes=1)
    return means


@operator("GlobalMaxPool", shape=_global_pool_shape)
def global_max_pool(x: Array) -> Array:
    """The greatest element of each channel, or NaN if any is."""
    maxima: Array = reduce_max(x, _spatial_axes(x), noop_with_empty_axes=1)
    return maxima


widen_halves(global_average_pool)
widen_halves(global_max_pool)


@global_average_pool.native("float32", "float64", layouts=ANY_LAYOUT)
def lower_global_average_pool(ctx: LoweringContext, x: Tensor) -> Tensor:
    return _lower_global_pool(ctx, x, Fold.SUM, Finish.MEAN)


@global_max_pool.native("float32", "float64", layouts=ANY_LAYOUT)
def lower_global_max_pool(ctx: LoweringContext, x: Tensor) -> Tensor:
    return _lower_global_pool(ctx, x, Fold.MAXIMUM, Finish.NOTHING)


def _lower_global_pool(ctx: LoweringContext, x: Tensor, fold: Fold, finish: Finish) -> Tensor:
    if same(x.strides[1], 1):
        lines = as_lines(ctx, x.transposed(channels_last(x.ndim)), 1, x.ndim - 2)
    else:
        lines = as_lines(ctx, x, 2, x.ndim - 1)
    y, params = ctx.output(), (int(fold), int(finish), lines.shape[1])
    ctx.call(f"reduce_f{8 * x.dtype.itemsize}", [lines], [y], params)
    return y


@operator("GlobalLpPool", shape=_global_pool_shape)
def global_lp_pool(x: Array, *, p: float = 2) -> Array:
    """The p-norm of each channel."""
    with np.errstate(all="ignore"):
        sums = (np.abs(widened(x)) ** p).sum(tuple(_spatial_axes(x)), keepdims=True)
    norms: Array = sums ** (1 / p)
    return norms.astype(x.dtype)


@global_lp_pool.expansion
def _global_lp_pool_as_sum(g: Builder, x: Any, *, p: float = 2) -> Value:
    axes = _spatial_axes(x.spec)
    return _norm(g, x, p, lambda powers: g.add("ReduceSum", powers, axes, noop_with_empty_axes=1))
