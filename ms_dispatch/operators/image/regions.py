"""Pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import is_half, widened
from ms_dispatch.operators.image.interpolation import Tap, bounded, interpolate, linear_taps
from ms_dispatch.program import Tensor

#: A bin takes at most this many samples along an axis, as in kernels/image/sampling.c.
_MAX_SAMPLES = 4096
_CHANNELS_LAST = (0, 2, 3, 1)


def _check_regions(x: Shaped, rois: Shaped, width: int) -> None:
    if x.ndim != 4 or x.shape[2] < 1 or x.shape[3] < 1 or tuple(rois.shape[1:]) != (width,):
        shapes = describe(x.shape, rois.shape)
        raise ShapeError(f"images and rows of {width} are needed, but the inputs are {shapes}")


def _image(x: Array, index: Any) -> Array:
    if not 0 <= index < len(x):
        raise InputError(f"the batch index {index} is out of range for {len(x)} images")
    return widened(x[int(index)])


def _roi_align_shape(
    x: Shaped,
    rois: Shaped,
    batch_indices: Shaped,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    **_: Any,
) -> Spec:
    _check_regions(x, rois, 4)
    if tuple(batch_indices.shape) != (rois.shape[0],) or batch_indices.dtype.kind != "i":
        raise ShapeError("batch_indices needs one integer for each region")
    if mode not in ("avg", "max"):
        raise ShapeError(f"the mode {mode!r} is not known")
    if coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise ShapeError(f"the transformation {coordinate_transformation_mode!r} is not known")
    return Spec(x.dtype, (rois.shape[0], x.shape[1], output_height, output_width))


def _sample_taps(ends: Array, bins: int, ratio: int, size: int, least: float) -> list[Tap]:
    """The taps of a region's samples along one axis, as (bins, samples in a bin)."""
    width = np.maximum(ends[1] - ends[0], least) / bins
    samples = ratio if ratio > 0 else np.maximum(np.ceil(width), 0)
    if not samples <= _MAX_SAMPLES:
        raise InputError("a region is too large to sample")
    starts = ends[0] + np.arange(bins, dtype=ends.dtype)[:, None] * width
    at = bounded(starts + (np.arange(int(samples), dtype=ends.dtype) + 0.5) * width / samples)
    # A sample within one pixel of the image is moved onto it, and any other gives zero.
    is_inside = (at >= -1) & (at <= size)
    taps = linear_taps(widened(at).clip(0, size - 1))
    return [(np.where(is_inside, pixel.clip(0, size - 1), -1), weight) for pixel, weight in taps]


@operator("RoiAlign", shape=_roi_align_shape, operands=(2,))
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """Cuts each region (x1, y1, x2, y2) into bins, and pools bilinear samples in each.

    The mode "max" takes the greatest weighted corner of any sample, as ONNX's tests have it.
    """
    transformation = coordinate_transformation_mode
    _roi_align_shape(
        x, rois, batch_indices, coordinate_transformation_mode=transformation, mode=mode
    )
    shift, least = (0.5, -np.inf) if transformation == "half_pixel" else (0.0, 1.0)
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    with np.errstate(all="ignore"):
        boxes = (rois.astype(np.float32) if is_half(rois.dtype) else rois) * spatial_scale - shift
        for region, box in enumerate(boxes if y.size else ()):
            image = _image(x, batch_indices[region])
            rows = _sample_taps(box[1::2], output_height, sampling_ratio, x.shape[2], least)
            columns = _sample_taps(box[0::2], output_width, sampling_ratio, x.shape[3], least)
            rows = [(pixel[..., None, None], weight[..., None, None]) for pixel, weight in rows]
            corners = np.stack([interpolate(image, [[a], [b]]) for a in rows for b in columns])
            if corners.size:
                y[region] = corners.max((0, 3, 5)) if mode == "max" else corners.sum(0).mean((2, 4))
    return y


@roi_align.upgrade(before=16)
def _roi_align_10(g: Builder, *inputs: Any, **attributes: Any) -> Any:
    return g.add(
        "RoiAlign", *inputs, coordinate_transformation_mode="output_half_pixel", **attributes
    )


@roi_align.native("float32", layouts=ANY_LAYOUT)
def lower_roi_align(
    ctx: LoweringContext,
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    y = ctx.output(0, _CHANNELS_LAST)
    is_half_pixel = coordinate_transformation_mode == "half_pixel"
    images = ctx.dense(x, _CHANNELS_LAST).transposed(_CHANNELS_LAST)
    ctx.call(
        "roi_align_f32",
        [images, ctx.dense(rois), ctx.dense(batch_indices)],
        [y.transposed(_CHANNELS_LAST)],
        params=(int(mode == "max"), int(is_half_pixel), sampling_ratio, float(spatial_scale)),
    )
    return y


def _max_roi_pool_shape(x: Shaped, rois: Shaped, *, pooled_shape: Sequence[int], **_: Any) -> Spec:
    _check_regions(x, rois, 5)
    height, width = pooled_shape
    return Spec(x.dtype, (rois.shape[0], x.shape[1], height, width))


def _whole_bins(ends: Array, bins: int, size: int) -> list[slice]:
    """The pixels of each bin along one axis. Halves round away from zero."""
    first, last = (int(end + np.copysign(0.5, end)) for end in widened(bounded(ends)))
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    starts, stops = (
        (first + each.astype(np.int64)).clip(0, size) for each in (np.floor(edges), np.ceil(edges))
    )
    return list(map(slice, starts[:-1], stops[1:]))


@operator("MaxRoiPool", shape=_max_roi_pool_shape)
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    """The maximum in each bin of each region (image, x1, y1, x2, y2); zero in an empty bin."""
    _check_regions(x, rois, 5)
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for region, roi in enumerate(rois.astype(np.float32)):
        image, box = _image(x, roi[0]), roi[1:] * spatial_scale
        rows = _whole_bins(box[1::2], pooled_shape[0], x.shape[2])
        columns = _whole_bins(box[0::2], pooled_shape[1], x.shape[3])
        for row, column in np.ndindex(*pooled_shape):
            pixels = image[:, rows[row], columns[column]]
            if pixels.size:
                y[region, :, row, column] = pixels.max((1, 2))
    return y
