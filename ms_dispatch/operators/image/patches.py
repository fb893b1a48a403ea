"""Ops that cut an image to size, or put one together from blocks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe, maximum
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.window import as_image, image_axes, window_axes_of, window_params
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, ints, normalize_axes
from ms_dispatch.opdef.widening import widen_halves, widened
from ms_dispatch.program import Tensor


def _center_crop_pad_shape(x: Shaped, shape: Shaped, *, axes: Sequence[int] | None = None) -> Spec:
    listed = range(x.ndim) if axes is None else normalize_axes(axes, x.ndim)
    if len(listed) != shape.size:
        raise ShapeError(f"{len(listed)} sizes are needed, not {int(shape.size)}")
    sizes = dict(zip(listed, ints(shape), strict=True))
    return Spec(x.dtype, [sizes.get(axis, dim) for axis, dim in enumerate(x.shape)])


def _margins(outer: Sequence[Dim], inner: Sequence[Dim]) -> list[Dim]:
    """Where `inner` starts when it is centred in `outer`, or 0 where it is the larger."""
    return [maximum(big - small, 0) // 2 for big, small in zip(outer, inner, strict=True)]


@operator("CenterCropPad", shape=_center_crop_pad_shape, operands=(1,))
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    """The middle of `x` in the middle of zeros of `shape`. An odd margin is wider at the end."""
    sizes = [int(dim) for dim in _center_crop_pad_shape(x, shape, axes=axes).shape]
    y = np.full(sizes, "" if x.dtype.kind in "OUT" else 0, x.dtype)
    kept = list(map(min, sizes, x.shape))
    source, target = (
        tuple(slice(start, start + n) for start, n in zip(_margins(outer, kept), kept, strict=True))
        for outer in (x.shape, sizes)
    )
    y[target] = x[source]
    return y


@center_crop_pad.expansion
def _expand_center_crop_pad(g: Builder, x: Any, shape: Any, **attributes: Any) -> Any:
    sizes = _center_crop_pad_shape(x.spec, shape.spec, **attributes).shape
    starts = _margins(x.spec.shape, sizes)
    middle = g.add("Slice", x, starts, [a + n for a, n in zip(starts, sizes, strict=True)])
    before = _margins(sizes, middle.spec.shape)
    after = [n - kept - a for n, kept, a in zip(sizes, middle.spec.shape, before, strict=True)]
    return g.add("Pad", middle, [*before, *after])


def _block_counts(image: Sequence[Dim], block: Sequence[Dim], **geometry: Any) -> list[Dim]:
    """How many blocks fit along each axis."""
    return [slide.outputs for slide in window_axes_of((1, 1, *image), block, **geometry)]


def _col2im_shape(x: Shaped, image_shape: Shaped, block_shape: Shaped, **geometry: Any) -> Spec:
    image, block = ints(image_shape), ints(block_shape)
    counts = _block_counts(image, block, **geometry)
    if x.ndim != 3 or x.shape[1] % prod(block) or x.shape[2] != prod(counts):
        raise ShapeError(f"the input, image and block, {describe(x.shape, image, block)}, clash")
    return Spec(x.dtype, (x.shape[0], x.shape[1] // prod(block), *image))


@operator("Col2Im", shape=_col2im_shape, operands=(1, 2))
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """Adds up blocks, given as (batch, channels * block size, blocks), in their places."""
    geometry = {"dilations": dilations, "pads": pads, "strides": strides}
    spec = _col2im_shape(x, image_shape, block_shape, **geometry)
    batch, channels, *image = map(int, spec.shape)
    block, rank = block_shape.tolist(), len(image)
    counts = np.array(_block_counts(image, block, **geometry))
    blocks = widened(x).reshape(batch, channels, *block, *counts)
    before, after = np.reshape(pads or [0] * 2 * rank, (2, rank))
    padded = np.zeros((batch, channels, *(before + image + after)), blocks.dtype)
    steps = np.array(strides or [1] * rank)
    for tap in np.ndindex(*block):
        starts = np.multiply(tap, dilations or 1)
        places: Any = (..., *map(slice, starts, starts + counts * steps, steps))
        padded[places] += blocks[:, :, *tap]
    inside: Any = (..., *map(slice, before, before + image))
    return np.asarray(padded[inside], x.dtype)


widen_halves(col2im)


def _has_one_or_two_axes(x: Shaped, image_shape: Shaped, *others: Any, **geometry: Any) -> bool:
    return image_shape.size in (1, 2)


@col2im.native("float32", when=_has_one_or_two_axes)
def lower_col2im(
    ctx: LoweringContext, x: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any
) -> Tensor:
    y = ctx.output()
    rows, columns = image_axes(window_axes_of(y.shape, ints(block_shape), **geometry))
    planes, taps = y.shape[0] * y.shape[1], rows.kernel * columns.kernel
    blocks = ctx.reshape(ctx.dense(x), (planes, taps, rows.outputs, columns.outputs))
    image = ctx.reshape(y, (planes, 1, *as_image(y).shape[2:]))
    ctx.call("col2im_f32", [blocks], [image], window_params(rows, columns))
    return y
