"""DeformConv, which has a reference only."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.window import window_axes_of
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import widened
from ms_dispatch.operators.image.interpolation import bounded, interpolate, linear_taps


def _deform_conv_shape(
    x: Shaped,
    w: Shaped,
    offset: Shaped,
    bias: Shaped | None = None,
    mask: Shaped | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Spec:
    rank, window = x.ndim - 2, tuple(w.shape[2:])
    slides = window_axes_of(x.shape, window, dilations=dilations, pads=pads, strides=strides)
    extents = [slide.outputs for slide in slides]
    taps = offset_group * prod(window)
    fits = (
        tuple(kernel_shape or window) == window
        and min(group, offset_group) > 0
        and x.shape[1] == w.shape[1] * group
        and w.shape[0] % group == 0 == x.shape[1] % offset_group
        and tuple(offset.shape) == (x.shape[0], taps * rank, *extents)
        and (bias is None or tuple(bias.shape) == (w.shape[0],))
        and (mask is None or tuple(mask.shape) == (x.shape[0], taps, *extents))
    )
    if not fits:
        shapes = describe(*(each.shape for each in (x, w, offset, bias, mask) if each is not None))
        raise ShapeError(f"the inputs, {shapes}, do not fit each other and the attributes")
    return Spec(x.dtype, (x.shape[0], w.shape[0], *extents))


@operator("DeformConv", shape=_deform_conv_shape)
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    """A convolution each of whose taps is moved by `offset` and weighted by `mask`."""
    geometry = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    spec = _deform_conv_shape(
        x, w, offset, bias, mask, group=group, offset_group=offset_group, **geometry
    )
    batch, filters, *extents = map(int, spec.shape)
    rank, taps, points = len(extents), prod(w.shape[2:]), prod(extents)
    # The undeformed position of each tap of each output pixel, as (taps, rank, points).
    within = np.indices(w.shape[2:]).reshape(rank, taps).T * (dilations or 1) - (pads[:rank] or 0)
    corners = np.indices(extents).reshape(rank, points).T * (strides or 1)
    moves = widened(offset).reshape(batch, offset_group, taps, rank, points)
    positions = bounded(within[:, :, None] + corners.T + moves)
    images = widened(x).reshape(batch, offset_group, x.shape[1] // offset_group, *x.shape[2:])
    columns = np.empty((*images.shape[:3], taps, points))
    for part in np.ndindex(batch, offset_group):
        along_axes = [linear_taps(at) for at in positions[part].swapaxes(0, 1)]
        columns[part] = interpolate(images[part], along_axes)
    if mask is not None:
        columns *= widened(mask).reshape(batch, offset_group, 1, taps, points)
    depth = w.shape[1] * taps
    columns = columns.reshape(batch, group, depth, points)
    y = widened(w).reshape(group, filters // group, depth) @ columns
    y = y.reshape(batch, filters, points) + (0 if bias is None else widened(bias)[:, None])
    return np.asarray(y.reshape(batch, filters, *extents), x.dtype)
