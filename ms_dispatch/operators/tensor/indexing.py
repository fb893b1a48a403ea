"""Gathers and scatters by element, by tuple of indices, or along a sequence."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Dim, Spec, describe, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT, INTEGERS, split_around
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, normalize_axis
from ms_dispatch.opdef.widening import is_float, widened
from ms_dispatch.program import Tensor

#: The reductions of a scatter, in the order in which kernels/tensor/indexing.c numbers them.
_COMBINATIONS: dict[str, Any] = {
    "none": None,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _check_index_type(indices: Shaped) -> None:
    if indices.dtype.kind != "i":
        raise InputError(f"indices must be signed integers, not {indices.dtype}")


def _in_range(indices: Array, size: int) -> Array:
    """The indices counted from the front of an axis of `size`."""
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise InputError(f"index {indices[outside][0]} is out of range for an axis of size {size}")
    return np.where(indices < 0, indices.astype(np.int64) + size, indices)


def _check_updates(data: Shaped, updates: Shaped, shape: Sequence[Dim], reduction: str) -> None:
    if reduction not in (*_COMBINATIONS, "mean"):
        raise ShapeError(f"reduction is one of {[*_COMBINATIONS, 'mean']}, not {reduction!r}")
    if updates.dtype != data.dtype and data.dtype.kind not in "UOT":
        raise InputError(f"the updates are {updates.dtype}, but the data is {data.dtype}")
    if tuple(updates.shape) != tuple(shape):
        raise ShapeError(f"updates of {describe(shape)} are needed, not {describe(updates.shape)}")


def _scattered(data: Array, where: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        # Python's integers keep a sum exact where only the mean fits the type.
        totals = widened(data).copy() if is_float(data.dtype) else data.astype(object)
        counts = np.ones(data.shape, np.int64)
        np.add.at(totals, where, updates.astype(totals.dtype))
        np.add.at(counts, where, 1)
        means = totals / counts if is_float(data.dtype) else totals // counts.astype(object)
        return np.asarray(means).astype(data.dtype)
    result = data.copy()
    if reduction == "none":
        result[where] = updates
    else:
        _COMBINATIONS[reduction].at(result, where, updates)
    return result


def _has_kernel(data: Shaped, *_: Any, reduction: str = "none", **__: Any) -> bool:
    can_compute = data.dtype.name in ("float32", "float64", *INTEGERS)
    return reduction == "none" or (reduction in _COMBINATIONS and can_compute)


# By element


def _element_axis(data: Shaped, indices: Shaped, axis: int) -> int:
    _check_index_type(indices)
    axis = normalize_axis(axis, data.ndim)
    others = (at for at in range(data.ndim) if at != axis)
    if indices.ndim != data.ndim or any(indices.shape[at] > data.shape[at] for at in others):
        raise ShapeError(f"the indices and the data, {describe(indices.shape, data.shape)}, clash")
    return axis


def _element_positions(data: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    axis = _element_axis(data, indices, axis)
    positions: list[Array] = list(np.indices(indices.shape, sparse=True))
    positions[axis] = _in_range(indices, data.shape[axis])
    return tuple(positions)


def _gather_elements_shape(data: Spec, indices: Spec, *, axis: int = 0) -> Spec:
    _element_axis(data, indices, axis)
    return Spec(data.dtype, indices.shape)


@operator("GatherElements", shape=_gather_elements_shape, operands=(1,))
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    """For each index, the element at its position with the index put in along `axis`."""
    return data[_element_positions(data, indices, axis)]


@gather_elements.native("any", layouts=ANY_LAYOUT)
def lower_gather_elements(
    ctx: LoweringContext, data: Tensor, indices: Tensor, *, axis: int = 0
) -> Tensor:
    y = ctx.output(0)
    ctx.call(
        "gather_elements", [data, indices], [y], (normalize_axis(axis, data.ndim),), looks_up=True
    )
    return y


def _scatter_elements_shape(
    data: Spec, indices: Spec, updates: Spec, *, axis: int = 0, reduction: str = "none"
) -> Spec:
    axis = _element_axis(data, indices, axis)
    _check_updates(data, updates, indices.shape, reduction)
    if data.shape[axis] == 0 and indices.size != 0:
        raise InputError("every index is out of range for an axis of size 0")
    return Spec(data.dtype, data.shape)


@operator("ScatterElements", shape=_scatter_elements_shape, operands=(1,))
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    """A copy of `data` with each update applied where GatherElements would read."""
    _check_updates(data, updates, indices.shape, reduction)
    with np.errstate(all="ignore"):
        return _scattered(data, _element_positions(data, indices, axis), updates, reduction)


@scatter_elements.native("any", when=_has_kernel, layouts=ANY_LAYOUT)
def lower_scatter_elements(
    ctx: LoweringContext,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    y = ctx.output(0)
    params = (normalize_axis(axis, data.ndim), list(_COMBINATIONS).index(reduction))
    ctx.call("scatter_elements", [ctx.dense(data), indices, updates], [y], params, in_place=(0,))
    return y


@operator("Scatter", shape=_scatter_elements_shape, operands=(1,))
def scatter(data: Array, indices: Array, updates: Array, *, axis: int = 0) -> Array:
    """The name of ScatterElements before opset 11."""
    return np.asarray(scatter_elements(data, indices, updates, axis=axis))


@scatter.expansion
def _expand_scatter(g: Builder, *inputs: Any, axis: int = 0) -> Any:
    return g.add("ScatterElements", *inputs, axis=axis)


# By tuple


def _gather_nd_shape(data: Shaped, indices: Shaped, *, batch_dims: int = 0) -> Spec:
    _check_index_type(indices)
    fits = (
        0 <= batch_dims < min(data.ndim, indices.ndim)
        and batch_dims + indices.shape[-1] <= data.ndim
        and tuple(data.shape[:batch_dims]) == tuple(indices.shape[:batch_dims])
    )
    if not fits:
        shapes = describe(indices.shape, data.shape)
        raise ShapeError(f"the indices and the data, {shapes}, clash with batch_dims={batch_dims}")
    return Spec(
        data.dtype, (*indices.shape[:-1], *data.shape[batch_dims + int(indices.shape[-1]) :])
    )


def _tuple_positions(data: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    """Indexes `data[None]`, whose extra axis lets a tuple be empty."""
    _gather_nd_shape(data, indices, batch_dims=batch_dims)
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    columns = np.moveaxis(indices, -1, 0)
    sizes = data.shape[batch_dims:]
    checked = (
        _in_range(np.asarray(each), size) for each, size in zip(columns, sizes, strict=False)
    )
    return (np.zeros(indices.shape[:-1], np.int64), *batches, *checked)


def _as_slices(ctx: LoweringContext, data: Tensor, batch_dims: int, depth: int) -> Tensor:
    """`data` as (batches, the indexed axes..., a contiguous slice)."""
    end = batch_dims + depth
    shape = (prod(data.shape[:batch_dims]), *data.shape[batch_dims:end], prod(data.shape[end:]))
    view = data.reshaped(shape)
    if view and (same(shape[-1], 1) or same(view.strides[-1], 1)):
        return view
    return ctx.reshape(ctx.dense(data), shape)


def _as_tuples(ctx: LoweringContext, indices: Tensor, batch_dims: int) -> Tensor:
    return ctx.reshape(
        ctx.dense(indices), split_around(indices.shape, batch_dims, indices.ndim - 2)
    )


@operator("GatherND", shape=_gather_nd_shape, operands=(1,))
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    """For each tuple along the last axis of `indices`, the slice of `data` that it names."""
    return np.asarray(data[None][_tuple_positions(data, indices, batch_dims)], data.dtype)


@gather_nd.native("any", layouts=ANY_LAYOUT)
def lower_gather_nd(
    ctx: LoweringContext, data: Tensor, indices: Tensor, *, batch_dims: int = 0
) -> Tensor:
    y, slices = ctx.output(0), _as_slices(ctx, data, batch_dims, int(indices.shape[-1]))
    ctx.call("gather_nd", [slices, _as_tuples(ctx, indices, batch_dims)], [y], looks_up=True)
    return y


def _scatter_nd_shape(
    data: Shaped, indices: Shaped, updates: Shaped, *, reduction: str = "none"
) -> Spec:
    _check_updates(data, updates, _gather_nd_shape(data, indices).shape, reduction)
    if data.size == 0 and updates.size != 0:
        raise InputError("every index is out of range for an axis of size 0")
    return Spec(data.dtype, data.shape)


@operator("ScatterND", shape=_scatter_nd_shape, operands=(1,))
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    """A copy of `data` with each update applied where GatherND would read."""
    _scatter_nd_shape(data, indices, updates, reduction=reduction)
    where = tuple(np.asarray(each)[None] for each in _tuple_positions(data, indices))
    with np.errstate(all="ignore"):
        return _scattered(data[None], where, updates[None], reduction).reshape(data.shape)


@scatter_nd.native("any", when=_has_kernel, layouts=ANY_LAYOUT)
def lower_scatter_nd(
    ctx: LoweringContext, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    y, depth = ctx.output(0), int(indices.shape[-1])
    ctx.call(
        "scatter_nd",
        [ctx.dense(data), _as_tuples(ctx, indices, 0), ctx.dense(updates)],
        [_as_slices(ctx, y, 0, depth)],
        params=(0, list(_COMBINATIONS).index(reduction)),
        in_place=(0,),
    )
    return y


# Along a sequence


def _tensor_scatter_shape(
    past_cache: Shaped,
    update: Shaped,
    write_indices: Shaped | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Spec:
    axis = normalize_axis(axis, past_cache.ndim)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ShapeError(f"axis {axis} or mode {mode!r} is not allowed")
    shape = list(past_cache.shape)
    if update.ndim == len(shape) and update.shape[axis] <= shape[axis]:
        shape[axis] = update.shape[axis]
    _check_updates(past_cache, update, shape, "none")
    if write_indices is not None:
        _check_index_type(write_indices)
        if tuple(write_indices.shape) != (shape[0],):
            raise ShapeError("write_indices needs one element for each item of the batch")
    return Spec(past_cache.dtype, past_cache.shape)


@operator("TensorScatter", shape=_tensor_scatter_shape, operands=(2,))
def tensor_scatter(
    past_cache: Array,
    update: Array,
    write_indices: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    """A copy of the cache with `update` written along `axis`, from each batch item's index on."""
    _tensor_scatter_shape(past_cache, update, write_indices, axis=axis, mode=mode)
    result, capacity, count = past_cache.copy(), past_cache.shape[axis], update.shape[axis]
    starts = [0] * len(result) if write_indices is None else write_indices.tolist()
    for batch, start in enumerate(starts if count else ()):
        if mode == "linear" and not 0 <= start <= capacity - count:
            raise InputError(f"index {start} is out of range for {count} of {capacity} positions")
        positions = (start % capacity + np.arange(count)) % capacity
        np.moveaxis(result, axis, 1)[batch, positions] = np.moveaxis(update, axis, 1)[batch]
    return result


@tensor_scatter.native("any", layouts=ANY_LAYOUT)
def lower_tensor_scatter(
    ctx: LoweringContext,
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    y, axis = ctx.output(0), normalize_axis(axis, update.ndim)
    past, added, present = (
        ctx.reshape(ctx.dense(t), (t.shape[0], *split_around(t.shape[1:], axis - 1, axis - 1)))
        for t in (past_cache, update, y)
    )
    inputs = [past, added, write_indices and ctx.dense(write_indices)]
    ctx.call("tensor_scatter", inputs, [present], (int(mode == "circular"),), in_place=(0,))
    return y


def _reverse_sequence_shape(
    x: Shaped, sequence_lens: Shaped, *, batch_axis: int = 1, time_axis: int = 0
) -> Spec:
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1}:
        raise ShapeError("the batch and time axes must be the first two of the input")
    _check_index_type(sequence_lens)
    if tuple(sequence_lens.shape) != (x.shape[batch_axis],):
        raise ShapeError("sequence_lens needs one element for each item of the batch")
    return Spec(x.dtype, x.shape)


@operator("ReverseSequence", shape=_reverse_sequence_shape, operands=(1,))
def reverse_sequence(
    x: Array, sequence_lens: Array, *, batch_axis: int = 1, time_axis: int = 0
) -> Array:
    """Reverses the first `sequence_lens[i]` steps of each item `i` of the batch."""
    _reverse_sequence_shape(x, sequence_lens, batch_axis=batch_axis, time_axis=time_axis)
    result = x.copy()
    source, target = (np.moveaxis(each, batch_axis, 0) for each in (x, result))
    for item, length in enumerate(sequence_lens.tolist()):
        if not 0 <= length <= x.shape[time_axis]:
            raise InputError(f"length {length} is out of range for {x.shape[time_axis]} steps")
        target[item, :length] = source[item, :length][::-1]
    return result


@reverse_sequence.native("any", layouts=ANY_LAYOUT)
def lower_reverse_sequence(
    ctx: LoweringContext,
    x: Tensor,
    sequence_lens: Tensor,
    *,
    batch_axis: int = 1,
    time_axis: int = 0,
) -> Tensor:
    y, shape = ctx.output(0), (*x.shape[:2], prod(x.shape[2:]))
    source, target = (
        ctx.reshape(ctx.dense(t), shape).transposed((batch_axis, time_axis, 2)) for t in (x, y)
    )
    ctx.call("reverse_sequence", [source, ctx.dense(sequence_lens)], [target])
    return y
