"""Gives a kernel its inputs as the planner keeps them, and packs them as it reads them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ms_dispatch.graph import Constant, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor, dense_strides
from ms_dispatch.storage.blocked import BlockedLayout, Tiling
from ms_dispatch.storage.builtin import LAYOUTS
from ms_dispatch.storage.layout import DEFAULT_BLOCK, Array, Layout
from ms_dispatch.storage.packed import pack_as


def is_strides(layout: str, rank: int) -> bool:
    """Whether a layout is only an order of strides. "nhwc" suits images of any rank."""
    return layout in ("contiguous", "nchw") or (layout == "nhwc" and rank > 2)


def in_strides(ctx: LoweringContext, tensor: Tensor, layout: str) -> Tensor:
    """`tensor` in such a layout."""
    return with_adjacent_channels(ctx, tensor) if layout == "nhwc" else ctx.dense(tensor)


def left_as_given(ctx: LoweringContext, tensor: Tensor) -> Tensor:
    """A constant whose value a lowering cannot see, and so keeps in no other form."""
    if ctx.for_coders or not tensor.is_constant:
        return tensor
    return replace(tensor, buffer=replace(tensor.buffer, constant=None))


def channels_last(rank: int) -> tuple[int, ...]:
    """The axis order of "nhwc", for an image of any rank."""
    return (0, *range(2, rank), 1)


def with_adjacent_channels(ctx: LoweringContext, image: Tensor) -> Tensor:
    """`image` with a channel stride of 1: itself where it can be, and else a channels-last copy."""
    if same(image.shape[1], 1):
        return image.view(image.shape, (image.strides[0], 1, *image.strides[2:]))
    return image if same(image.strides[1], 1) else ctx.dense(image, channels_last(image.ndim))


def packed(ctx: LoweringContext, tensor: Tensor, layout: str) -> Tensor:
    """The data of `tensor` in a built-in layout: a constant if it can be, else made by tasks."""
    with ctx.converting(f"packs an input of {ctx.node.op} as {layout}"):
        return packed_as(ctx, tensor, layout, LAYOUTS[layout])


def packed_as(ctx: LoweringContext, tensor: Tensor, name: str, layout: Layout) -> Tensor:
    """As `packed`, in any layout. A constant is packed once, and its original released."""
    if tensor.is_constant:
        return _packed_constant(ctx, tensor, name, layout)
    shape = tuple(map(int, tensor.shape))
    if not isinstance(layout, BlockedLayout):
        sample = layout.pack(np.zeros(shape, tensor.dtype), DEFAULT_BLOCK)
        data = ctx.allocate(sample.dtype, sample.shape)
        ctx.python(partial(layout.pack, block=DEFAULT_BLOCK), [tensor], [data])
        return data
    tiling = layout.tiling(shape, DEFAULT_BLOCK)
    data = ctx.allocate(tensor.dtype, tiling.data_shape)
    if tiling.is_padded:
        ctx.copy(ctx.constant(np.zeros((), tensor.dtype)), data)
    for plain, blocked in matching_views(tiling, tensor, data):
        ctx.copy(plain, blocked)
    return data


def _packed_constant(ctx: LoweringContext, tensor: Tensor, name: str, layout: Layout) -> Tensor:
    original = tensor.buffer.constant
    assert original is not None
    data = ctx.derive(tensor, layout, lambda array: pack_as(name, layout, array).data, name)
    covers_original = (
        tensor.is_dense(tensor.order) and tensor.size * tensor.dtype.itemsize == tensor.buffer.size
    )
    # A user's layout may lose precision, so only a blocked one can stand in for the original.
    if covers_original and tensor.dtype == original.dtype and isinstance(layout, BlockedLayout):
        shape = tuple(map(int, tensor.shape))
        assert data.buffer.constant is not None
        original.release(partial(_restore, layout, data.buffer.constant, shape, tensor.order))
    return data


def _restore(
    layout: BlockedLayout, data: Constant, shape: tuple[int, ...], order: tuple[int, ...]
) -> Array:
    return layout.unpack(data.array, shape, DEFAULT_BLOCK).transpose(order)


def matching_views(tiling: Tiling, tensor: Tensor, data: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Parts of `tensor`, each with the part of its packed `data` that holds the same elements."""
    stored_form = data.view(tiling.stored_shape, dense_strides(tiling.stored_shape))
    split = stored_form.transposed(tiling.to_split)
    views = []
    for piece in tiling.pieces():
        blocked = _boxed(split, piece.in_split)
        plain = _boxed(tensor, piece.in_array).reshaped(blocked.shape)
        assert plain is not None, "splitting an axis never takes a copy"
        views.append((plain, blocked))
    return views


def _boxed(tensor: Tensor, box: tuple[slice, ...]) -> Tensor:
    for axis, span in enumerate(box):
        tensor = tensor.sliced(axis, span.start, span.stop - span.start)
    return tensor
