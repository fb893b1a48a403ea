"""A volume (N, C, D, H, W) as images, for the kernels of two dimensions."""

from __future__ import annotations

import numpy as np

from ms_dispatch.graph import Dim, maximum, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.weights import channels_last, with_adjacent_channels
from ms_dispatch.lowering.window import WindowAxis
from ms_dispatch.program import Tensor

_CHANNELS_FIRST = (0, 3, 1, 2)


def planes(ctx: LoweringContext, volume: Tensor) -> Tensor:
    """The images (N * D, C, H, W) with adjacent channels: a view where that can be."""
    images = ctx.reshape(volume.transposed(channels_last(5)), _stacked_shape(volume))
    return with_adjacent_channels(ctx, images.transposed(_CHANNELS_FIRST))


def has_even_planes(volume: Tensor) -> bool:
    """Whether `planes` is a view of a volume with adjacent channels, and so can be written to."""
    return volume.transposed(channels_last(5)).reshaped(_stacked_shape(volume)) is not None


def _stacked_shape(volume: Tensor) -> tuple[Dim, ...]:
    batch, channels, depth, height, width = volume.shape
    return batch * depth, height, width, channels


def columns(ctx: LoweringContext, volume: Tensor) -> Tensor:
    """The image (N, C, D, H * W) of a volume whose pixels are evenly spaced."""
    batch, channels, depth, height, width = volume.shape
    image = ctx.reshape(
        volume.transposed(channels_last(5)), (batch, depth, height * width, channels)
    )
    return with_adjacent_channels(ctx, image.transposed(_CHANNELS_FIRST))


def planes_by_tap(ctx: LoweringContext, x: Tensor, slide: WindowAxis) -> list[Tensor]:
    """For each tap along the depth, the volume of the planes that it reads, padding included."""
    size, front = x.shape[2], maximum(0, slide.before)
    back = maximum(0, (slide.outputs - 1) * slide.stride + slide.span - slide.before - size)
    if same(front, 0) and same(back, 0):
        padded = with_adjacent_channels(ctx, x)
    else:
        shape = (*x.shape[:2], front + size + back, *x.shape[3:])
        padded, zero = ctx.allocate(x.dtype, shape, channels_last(5)), np.zeros((), x.dtype)
        ctx.copy(ctx.constant(zero), padded.sliced(2, 0, front))
        ctx.copy(x, padded.sliced(2, front, size))
        ctx.copy(ctx.constant(zero), padded.sliced(2, front + size, back))
    starts = (front - slide.before + tap * slide.dilation for tap in range(slide.kernel))
    return [padded.sliced(2, start, slide.outputs, slide.stride) for start in starts]
