"""Concat, Gather and Tile, which move elements without looking at them."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, KernelError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe, hint, same
from ms_dispatch.lowering.caches import join_cache
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, split_around
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, ints, normalize_axis
from ms_dispatch.program import Tensor
from ms_dispatch.runtime.references import Binding


def _concat_shape(*inputs: Any, axis: int) -> Spec:
    first = inputs[0]
    axis = normalize_axis(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for other in inputs[1:]:
        if other.dtype != first.dtype:
            raise ShapeError(f"{first.dtype} and {other.dtype} cannot be joined")
        around = other.shape[:axis], other.shape[axis + 1 :]
        if other.ndim != first.ndim or around != (before, after):
            raise ShapeError(f"{describe(first.shape, other.shape)} do not join along axis {axis}")
    return Spec(first.dtype, (*before, sum(x.shape[axis] for x in inputs), *after))


@operator("Concat", shape=_concat_shape)
def concat(*inputs: Array, axis: int) -> Array:
    """The inputs, one after another along `axis`."""
    return np.concatenate(inputs, axis)


@concat.on_objects("object")
def _bind_concat(objects: ModuleType, *, axis: int) -> Binding:
    return objects.concatenate, axis


@concat.native("any", layouts=ANY_LAYOUT)
def lower_concat(ctx: LoweringContext, *inputs: Tensor, axis: int) -> Tensor:
    axis = normalize_axis(axis, inputs[0].ndim)
    is_cache = inputs[0].buffer in ctx.builder.inputs.caches and inputs[0].ndim == 4
    if is_cache and axis == 2 and len(inputs) == 2 and not ctx.for_coders:
        return join_cache(ctx, *inputs)
    parts = [x for x in inputs if not same(x.shape[axis], 0)] or [inputs[0]]
    if len(parts) == 1:
        return parts[0]
    order = max(parts, key=lambda x: hint(x.size)).order
    result = ctx.builder.joined.pop(ctx.node, None) or ctx.output(order=order)
    start: Dim = 0
    for part in parts:
        if part.buffer is not result.buffer or not same(part.offset, start):
            ctx.copy(part, result.sliced(axis, start, part.shape[axis]))
        start = start + part.shape[axis]
    return result


def _gather_shape(data: Shaped, indices: Shaped, *, axis: int = 0) -> Spec:
    if indices.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {indices.dtype}")
    axis = normalize_axis(axis, data.ndim)
    if same(data.shape[axis], 0) and indices.size != 0:
        raise ShapeError("an index is out of range for an empty axis")
    return Spec(data.dtype, (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]))


@operator("Gather", shape=_gather_shape, operands=(1,))
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    """The slices along `axis` at `indices`, which count from the end where negative."""
    if indices.size:
        _gather_shape(data, indices, axis=axis)
    size = data.shape[normalize_axis(axis, data.ndim)]
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        raise KernelError(f"an index is out of range for an axis of {size}")
    return np.asarray(np.take(data, indices.astype(np.int64), axis), data.dtype)


@gather.on_objects("object")
def _bind_gather(objects: ModuleType, *, axis: int = 0) -> Binding:
    return objects.take, axis


def _has_wide_indices(data: Spec, indices: Spec, *, axis: int = 0) -> bool:
    return indices.dtype in (np.int32, np.int64)


@gather.native("any", layouts=ANY_LAYOUT, when=_has_wide_indices)
def lower_gather(ctx: LoweringContext, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    if same(indices.size, 1) and (indices.is_constant or indices.items is not None):
        (index,) = ints(indices)
        if -size <= index < size:
            picked = data.sliced(axis, index + size if index < 0 else index, 1)
            return ctx.reshape(picked, ctx.specs[0].shape)
    shape = split_around(data.shape, axis, axis)
    table = data.reshaped(shape)
    if table is None or not (same(shape[2], 1) or same(table.strides[2], 1)):
        table = ctx.reshape(ctx.dense(data), shape)
    result = ctx.output()
    ctx.call(
        "gather",
        [table, ctx.reshape(ctx.dense(indices), [indices.size])],
        [result],
        looks_up=True,
    )
    return result


def _tile_shape(input: Shaped, repeats: Shaped) -> Spec:
    counts = ints(repeats)
    if len(counts) != input.ndim or any(count < 0 for count in counts):
        raise ShapeError(f"the repeats {describe(counts)} do not fit rank {input.ndim}")
    return Spec(input.dtype, [dim * count for dim, count in zip(input.shape, counts, strict=True)])


@operator("Tile", shape=_tile_shape, operands=(1,))
def tile(input: Array, repeats: Array) -> Array:
    """The whole input, repeated along each axis."""
    _tile_shape(input, repeats)
    return np.tile(input, repeats)


@tile.native("any", layouts=ANY_LAYOUT)
def lower_tile(ctx: LoweringContext, input: Tensor, repeats: Tensor) -> Tensor:
    shape: list[Dim] = []
    strides: list[Dim] = []
    for count, dim, stride in zip(ints(repeats), input.shape, input.strides, strict=True):
        shape += [count, dim]
        strides += [0, stride]
    return ctx.reshape(input.view(shape, strides), ctx.specs[0].shape)
