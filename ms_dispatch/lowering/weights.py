"""How a lowering asks the storage-format registry where an input is kept, and gets it so.

A kernel reads one layout. An input that the registry keeps in another is converted on each run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Constant, Spec, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.program import Tensor, dense_strides
from ms_dispatch.storage import pack
from ms_dispatch.storage.blocked import BlockedLayout, Tiling
from ms_dispatch.storage.layout import DEFAULT_BLOCK, Array, expanded_shape, find_layout

_FUSED_PREFIX = "ms_dispatch::Fused"


def stored(
    ctx: LoweringContext,
    tensor: Tensor,
    index: int,
    layout: str,
    *,
    arrange: Callable[[Tensor], Tensor] | None = None,
    op: str | None = None,
) -> Tensor:
    """The data of input `index` packed as `layout`, for a kernel that reads it so.

    `arrange` gives the view of the input that is packed. The registry is asked under `op`, by
    default the node's ONNX op. Constants are packed once, and their originals released.
    """
    tensor = kept(ctx, tensor, index, layout, op=op)
    return packed(ctx, arrange(tensor) if arrange else tensor, layout)


def stored_image(ctx: LoweringContext, image: Tensor, index: int = 0) -> Tensor:
    """An activation as it is kept, for a kernel that takes any strides. "nhwc" suits any rank."""
    layout, mask = _choose(ctx, _input_spec(ctx, image, index), index, None)
    if layout is None:
        return image
    ctx.note(f"input {index} is kept as {layout}")
    if layout == "nhwc":
        return with_adjacent_channels(ctx, image)
    if layout in ("nchw", "contiguous"):
        return ctx.dense(image)
    return _by_way_of(ctx, image, layout, mask)


def kept(
    ctx: LoweringContext, tensor: Tensor, index: int, readable: str, *, op: str | None = None
) -> Tensor:
    """`tensor` itself, unless it is kept in a layout other than `readable`: then a copy of that."""
    layout, mask = _choose(ctx, _input_spec(ctx, tensor, index), index, op)
    if layout in (None, readable):
        ctx.note(f"input {index} is kept as {readable}")
        return tensor
    assert layout is not None
    ctx.note(f"input {index} is kept as {layout}, and converted on each run")
    return _by_way_of(ctx, tensor, layout, mask)


def stored_bias(ctx: LoweringContext, bias: Tensor | None) -> Tensor | None:
    """A dense bias. The registry knows it as input 2, wherever a fused op has put it."""
    if bias is None:
        return None
    layout, mask = _choose(ctx, Spec(bias.dtype, bias.shape), 2, None)
    if layout is None:
        return ctx.dense(bias)
    ctx.note(f"the bias is kept as {layout}, and converted on each run")
    return _by_way_of(ctx, bias, layout, mask)


def channels_last(rank: int) -> tuple[int, ...]:
    """The axis order of "nhwc", for an image of any rank."""
    return (0, *range(2, rank), 1)


def with_adjacent_channels(ctx: LoweringContext, image: Tensor) -> Tensor:
    """`image` with a channel stride of 1: itself where it can be, and else a channels-last copy."""
    if same(image.shape[1], 1):
        return image.view(image.shape, (image.strides[0], 1, *image.strides[2:]))
    return image if same(image.strides[1], 1) else ctx.dense(image, channels_last(image.ndim))


def packed(ctx: LoweringContext, tensor: Tensor, layout: str) -> Tensor:
    """The data of `tensor` in `layout`: a constant where it can be, and else made by tasks."""
    if tensor.is_constant:
        return _packed_constant(ctx, tensor, layout)
    with ctx.converting(f"packs an input of {ctx.node.op} as {layout}"):
        return _packed_on_each_run(ctx, tensor, layout)


def _packed_on_each_run(ctx: LoweringContext, tensor: Tensor, layout: str) -> Tensor:
    shape = tuple(map(int, tensor.shape))
    arrangement = find_layout(layout)
    if not isinstance(arrangement, BlockedLayout):
        sample = pack(np.zeros(shape, tensor.dtype), layout).data
        data = ctx.allocate(sample.dtype, sample.shape)
        ctx.python(partial(arrangement.pack, block=DEFAULT_BLOCK), [tensor], [data])
        return data
    tiling = arrangement.tiling(shape, DEFAULT_BLOCK)
    data = ctx.allocate(tensor.dtype, tiling.data_shape)
    if tiling.is_padded:
        ctx.copy(ctx.constant(np.zeros((), tensor.dtype)), data)
    for plain, blocked in _matching_views(tiling, tensor, data):
        ctx.copy(plain, blocked)
    return data


def _input_spec(ctx: LoweringContext, tensor: Tensor, index: int) -> Spec:
    value = ctx.node.inputs[index]
    return value.spec if value and value.spec else Spec(tensor.dtype, tensor.shape)


def _choose(ctx: LoweringContext, spec: Spec, index: int, op: str | None) -> tuple[str | None, str]:
    """The first layout that a registered `choose` names, newest first, and its mask."""
    node = replace(ctx.node, op=op or ctx.node.op.removeprefix(_FUSED_PREFIX))
    for info in ctx.formats.lookup(node.op, index):
        layout = info.choose(node, spec)
        if layout is not None:
            return layout, info.expand_dims
    return None, ""


def _by_way_of(ctx: LoweringContext, tensor: Tensor, layout: str, mask: str) -> Tensor:
    """A copy of `tensor` that each run unpacks from its data in `layout`."""
    try:
        arrangement = find_layout(layout)
        shape = expanded_shape(tuple(map(int, tensor.shape)), mask)
        data = packed(ctx, ctx.reshape(tensor, shape), layout)
    except InputError as error:
        raise InputError(f"an input of {ctx.node} cannot be kept as {layout!r}: {error}") from None
    result = ctx.allocate(tensor.dtype, shape)
    with ctx.converting(f"unpacks an input of {ctx.node.op} from {layout}"):
        if isinstance(arrangement, BlockedLayout):
            tiling = arrangement.tiling(shape, DEFAULT_BLOCK)
            for plain, blocked in _matching_views(tiling, result, data):
                ctx.copy(blocked, plain)
        else:
            unpack = partial(arrangement.unpack, shape=shape, block=DEFAULT_BLOCK)
            ctx.python(unpack, [data], [result])
    return result.view(tensor.shape, dense_strides(tensor.shape))


def _packed_constant(ctx: LoweringContext, tensor: Tensor, layout: str) -> Tensor:
    arrangement, original = find_layout(layout), tensor.buffer.constant
    assert original is not None
    data = ctx.derive(tensor, arrangement, lambda array: pack(array, layout).data, layout)
    covers_original = (
        tensor.is_dense(tensor.order) and tensor.size * tensor.dtype.itemsize == tensor.buffer.size
    )
    # A user's layout may lose precision, so only a blocked one can stand in for the original.
    if (
        covers_original
        and tensor.dtype == original.dtype
        and isinstance(arrangement, BlockedLayout)
    ):
        shape = tuple(map(int, tensor.shape))
        assert data.buffer.constant is not None
        original.release(partial(_restore, arrangement, data.buffer.constant, shape, tensor.order))
    return data


def _restore(
    layout: BlockedLayout, data: Constant, shape: tuple[int, ...], order: tuple[int, ...]
) -> Array:
    return layout.unpack(data.array, shape, DEFAULT_BLOCK).transpose(order)


def _matching_views(tiling: Tiling, tensor: Tensor, data: Tensor) -> list[tuple[Tensor, Tensor]]:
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
