"""Ops that only restate where elements lie. In a Program they are stride rules, not tasks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Dim, Shape, Spec, Value, ceil_div, hint, same
from ms_dispatch.graph.dims import MAX_DIM
from ms_dispatch.operators.definition import (
    Array,
    Builder,
    Lowering,
    broadcast_shapes,
    constant,
    ints,
    normalize_axes,
    normalize_axis,
    operator,
)
from ms_dispatch.operators.rules import describe
from ms_dispatch.program import Tensor

ANY_LAYOUT = ("contiguous", "any")


@operator("Identity", shape=lambda input: Spec(input.dtype, input.shape))
def identity(input: Any) -> Any:
    """The input itself."""
    return input


@identity.expansion
def _skip_identity(g: Builder, input: Value) -> Value:
    return input


@identity.native("any", layouts=ANY_LAYOUT)
def lower_identity(task: Lowering, input: Tensor) -> Tensor:
    return input


def _lower_reshaping(task: Lowering, data: Tensor, *operands: Any, **attributes: Any) -> Tensor:
    return task.reshape(data, task.specs[0].shape)


def _reshaped(data: Any, shape: Any, allowzero: int) -> Shape:
    dims = list(ints(shape))
    for axis, dim in enumerate(dims):
        if not allowzero and dim == 0:
            if axis >= data.ndim:
                raise ShapeError(f"a 0 at axis {axis} has no size to copy from rank {data.ndim}")
            dims[axis] = data.shape[axis]
    free = [axis for axis, dim in enumerate(dims) if dim < 0]
    rest = prod(dim for axis, dim in enumerate(dims) if axis not in free)
    if len(free) == 1 and dims[free[0]] == -1 and rest != 0:
        dims[free.pop()] = data.size // rest
    if free or prod(dims) != data.size:
        raise ShapeError(f"{describe(data.shape)} cannot be reshaped to {describe(ints(shape))}")
    return tuple(dims)


def _reshape_shape(data: Spec, shape: Spec, *, allowzero: int = 0) -> Spec:
    return Spec(data.dtype, _reshaped(data, shape, allowzero))


@operator("Reshape", shape=_reshape_shape, operands=(1,))
def reshape(data: Array, shape: Array, *, allowzero: int = 0) -> Array:
    """The same elements in another shape. -1 is inferred, and 0 copies unless `allowzero`."""
    return data.reshape(_reshaped(data, shape, allowzero))


def _flattened(shape: Shape, axis: int) -> Shape:
    axis = axis if axis == len(shape) else normalize_axis(axis, len(shape))
    return prod(shape[:axis]), prod(shape[axis:])


@operator("Flatten", shape=lambda input, axis=1: Spec(input.dtype, _flattened(input.shape, axis)))
def flatten(input: Array, *, axis: int = 1) -> Array:
    """A matrix whose rows span the axes before `axis`."""
    return input.reshape(_flattened(input.shape, axis))


def _squeezed(shape: Shape, axes: Any) -> Shape:
    chosen = {normalize_axis(axis, len(shape)) for axis in (() if axes is None else ints(axes))}
    if not chosen:
        return tuple(dim for dim in shape if dim != 1)
    if any(shape[axis] != 1 for axis in chosen):
        raise ShapeError(f"the axes {sorted(chosen)} of {describe(shape)} are not all of size 1")
    return tuple(dim for axis, dim in enumerate(shape) if axis not in chosen)


def _squeeze_shape(data: Spec, axes: Spec | None = None) -> Spec:
    return Spec(data.dtype, _squeezed(data.shape, axes))


@operator("Squeeze", shape=_squeeze_shape, operands=(1,))
def squeeze(data: Array, axes: Array | None = None) -> Array:
    """Drops the given axes of size 1, or all of them."""
    return data.reshape(_squeezed(data.shape, axes))


def _unsqueezed(shape: Shape, axes: Any) -> Shape:
    rank = len(shape) + len(ints(axes))
    added, dims = normalize_axes(ints(axes), rank), iter(shape)
    return tuple(1 if axis in added else next(dims) for axis in range(rank))


def _unsqueeze_shape(data: Spec, axes: Spec) -> Spec:
    return Spec(data.dtype, _unsqueezed(data.shape, axes))


@operator("Unsqueeze", shape=_unsqueeze_shape, operands=(1,))
def unsqueeze(data: Array, axes: Array) -> Array:
    """Inserts axes of size 1."""
    return data.reshape(_unsqueezed(data.shape, axes))


squeeze.promote(before=13, attributes=("axes",))
unsqueeze.promote(before=13, attributes=("axes",))
for _reshaping in (reshape, flatten, squeeze, unsqueeze):
    _reshaping.native("any", layouts=ANY_LAYOUT)(_lower_reshaping)


def _permutation(perm: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if perm is None:
        return tuple(reversed(range(rank)))
    if len(perm) != rank:
        raise ShapeError(f"perm {tuple(perm)} does not fit rank {rank}")
    return normalize_axes(perm, rank)


def _transpose_shape(data: Spec, *, perm: Sequence[int] | None = None) -> Spec:
    return Spec(data.dtype, [data.shape[axis] for axis in _permutation(perm, data.ndim)])


@operator("Transpose", shape=_transpose_shape)
def transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    """Reorders the axes; by default, reverses them."""
    return data.transpose(_permutation(perm, data.ndim))


@transpose.native("any", layouts=ANY_LAYOUT)
def lower_transpose(task: Lowering, data: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return data.transposed(_permutation(perm, data.ndim))


def _clamped(index: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """Guards here, rather than min and max, keep the dims that follow simple."""
    index = index + size if index < 0 else index
    return high if index > high else low if index < low else index


def _slices(
    shape: Shape, starts: Any, ends: Any, axes: Any, steps: Any
) -> list[tuple[int, Dim, Dim, int]]:
    """For each sliced axis: the axis, the first index, the length and the step."""
    first, last = ints(starts), ints(ends)
    chosen = normalize_axes(range(len(first)) if axes is None else ints(axes), len(shape))
    strides = [1] * len(first) if steps is None else [int(step) for step in ints(steps)]
    if not len(first) == len(last) == len(chosen) == len(strides) or 0 in strides:
        raise ShapeError("starts, ends, axes and steps must be of one length, with no step of 0")
    result = []
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        size = shape[axis]
        if step > 0:
            start = _clamped(start, size, 0, size)
            span = _clamped(end, size, 0, size) - start
        else:
            start = _clamped(start, size, 0, size - 1)
            span = start - _clamped(end, size, -1, size - 1) if size > 0 else 0
        # A step past every size picks one element, and must not overflow a stride.
        step = max(-MAX_DIM, min(step, MAX_DIM))
        is_empty = span < 0 or same(span, 0)
        result.append(
            (axis, 0, 0, 1) if is_empty else (axis, start, ceil_div(span, abs(step)), step)
        )
    return result


def _slice_shape(
    data: Spec, starts: Spec, ends: Spec, axes: Spec | None = None, steps: Spec | None = None
) -> Spec:
    shape = list(data.shape)
    for axis, _, length, _ in _slices(data.shape, starts, ends, axes, steps):
        shape[axis] = length
    return Spec(data.dtype, shape)


@operator("Slice", shape=_slice_shape, operands=(1, 2, 3, 4))
def slice_(
    data: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    """Elements from `starts` up to `ends`, both clamped to the array."""
    for axis, start, length, step in _slices(data.shape, starts, ends, axes, steps):
        before = (slice(None),) * axis
        data = data[(*before, slice(start, None, step))][(*before, slice(length))]
    return data


slice_.promote(before=10, attributes=("starts", "ends", "axes"))


@slice_.native("any", layouts=ANY_LAYOUT)
def lower_slice(
    task: Lowering,
    data: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    for axis, start, length, step in _slices(data.shape, starts, ends, axes, steps):
        data = data.sliced(axis, start, length, step)
    return data


def _parts(size: Dim, split: Any, count: int | None) -> list[tuple[Dim, Dim]]:
    """The start and length of each part."""
    if split is not None and split.size != 0:
        lengths = list(ints(split))
    elif count is None or count == 1:
        lengths = [size]
    elif size % count == 0:
        lengths = [size // count] * count
    else:
        each = ceil_div(size, count)
        lengths = [max(0, min(each, size - each * part)) for part in range(count)]
    if sum(lengths) != size or any(length < 0 for length in lengths):
        raise ShapeError(f"an axis of {hint(size)} does not split into {describe(lengths)}")
    return list(zip(accumulate(lengths, initial=0), lengths, strict=False))


def _split_shape(
    input: Spec, split: Spec | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Spec, ...]:
    axis = normalize_axis(axis, input.ndim)
    before, after = input.shape[:axis], input.shape[axis + 1 :]
    parts = _parts(input.shape[axis], split, num_outputs)
    return tuple(Spec(input.dtype, (*before, length, *after)) for _, length in parts)


@operator("Split", shape=_split_shape, operands=(1,))
def split(
    input: Array, split: Array | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    """Parts of the given lengths, or `num_outputs` equal ones of which the last may be short."""
    parts = _parts(input.shape[normalize_axis(axis, input.ndim)], split, num_outputs)
    return tuple(np.split(input, [int(start) for start, _ in parts[1:]], axis))


split.promote(before=13, attributes=("split",))


@split.native("any", layouts=ANY_LAYOUT)
def lower_split(
    task: Lowering,
    input: Tensor,
    split: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    axis = normalize_axis(axis, input.ndim)
    parts = _parts(input.shape[axis], split, num_outputs)
    return tuple(input.sliced(axis, start, length) for start, length in parts)


def _expand_shape(input: Any, shape: Any) -> Spec:
    return Spec(input.dtype, broadcast_shapes(input.shape, ints(shape)))


@operator("Expand", shape=_expand_shape, operands=(1,))
def expand(input: Array, shape: Array) -> Array:
    """The input broadcast against `shape`."""
    return np.broadcast_to(input, [int(dim) for dim in _expand_shape(input, shape).shape])


@expand.native("any", layouts=ANY_LAYOUT)
def lower_expand(task: Lowering, input: Tensor, shape: Tensor) -> Tensor:
    return input.broadcast_to(task.specs[0].shape)


def _filler(value: Array | None) -> Array:
    if value is not None and np.size(value) != 1:
        raise ShapeError(f"value must have one element, not {np.size(value)}")
    return np.zeros((), np.float32) if value is None else np.asarray(value).reshape(())


def _constant_of_shape_shape(input: Spec, *, value: Array | None = None) -> Spec:
    return Spec(_filler(value).dtype, ints(input))


@operator("ConstantOfShape", shape=_constant_of_shape_shape, operands=(0,))
def constant_of_shape(input: Array, *, value: Array | None = None) -> Array:
    """An array of the shape `input`, filled with `value`: by default a float32 zero."""
    return np.broadcast_to(_filler(value), input.ravel().tolist())


@constant_of_shape.native("any")
def lower_constant_of_shape(task: Lowering, input: Tensor, *, value: Array | None = None) -> Tensor:
    return task.constant(_filler(value)).broadcast_to(task.specs[0].shape)


def _shape_shape(data: Spec, *, start: int = 0, end: int | None = None) -> Spec:
    return Spec(np.int64, [len(data.shape[start:end])])


@operator("Shape", shape=_shape_shape)
def shape_of(data: Array, *, start: int = 0, end: int | None = None) -> Array:
    """The sizes of the axes from `start` up to `end`."""
    return np.array(data.shape[start:end], np.int64)


@shape_of.native("any", layouts=ANY_LAYOUT)
def lower_shape(task: Lowering, data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    result = task.output()
    task.call("store_params", [], [result], data.shape[start:end])
    return result


@operator("Size", shape=lambda data: Spec(np.int64, ()))
def size_of(data: Array) -> Array:
    """The number of elements."""
    return np.array(data.size, np.int64)


@size_of.native("any", layouts=ANY_LAYOUT)
def lower_size(task: Lowering, data: Tensor) -> Tensor:
    result = task.output()
    task.call("store_params", [], [result], [data.size])
    return result


def _dropout_shape(
    data: Spec, *controls: Spec | None, seed: int | None = None, num_outputs: int = 1
) -> tuple[Spec, ...]:
    return (Spec(data.dtype, data.shape), Spec(np.bool_, data.shape))[:num_outputs]


def _drops(ratio: Any, training_mode: Any) -> bool:
    training = training_mode is not None and bool(constant(training_mode).item())
    return training and (ratio is None or constant(ratio).item() != 0)


@operator("Dropout", shape=_dropout_shape, operands=(1, 2), pure=False)
def dropout(
    data: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    num_outputs: int = 1,
) -> Array | tuple[Array, Array]:
    """The data unchanged and a mask of ones; in training mode, a random share is zeroed."""
    mask = np.ones(data.shape, np.bool_)
    if _drops(ratio, training_mode):
        share = 0.5 if ratio is None else ratio.item()
        mask = np.asarray(np.random.default_rng(seed).random(data.shape) >= share)
        data = np.asarray(data * mask / (1 - share)).astype(data.dtype)
    return (data, mask) if num_outputs > 1 else data


@dropout.upgrade(before=10)
def _dropout_7(g: Builder, data: Value, *, ratio: float = 0.5, num_outputs: int = 1) -> Any:
    """The mask had the type of the data."""
    if num_outputs == 1:
        return g.add("Dropout", data)
    result, mask = g.add("Dropout", data, num_outputs=2)
    return result, g.add("CastLike", mask, data)


@dropout.upgrade(before=12)
def _dropout_10(g: Builder, data: Value, *, ratio: float = 0.5, num_outputs: int = 1) -> Any:
    return g.add("Dropout", data, **({"num_outputs": 2} if num_outputs > 1 else {}))


@dropout.expansion
def _skip_dropout(
    g: Builder,
    data: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    num_outputs: int = 1,
) -> Value | tuple[Value, Value] | None:
    if _drops(ratio and ratio.spec, training_mode and training_mode.spec):
        return None
    if num_outputs == 1:
        return data
    return data, g.add("Expand", np.array(True), g.add("Shape", data))
