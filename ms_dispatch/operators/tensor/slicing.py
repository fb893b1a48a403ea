"""Slice and Split. In a Program they are views, not tasks."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, ceil_div, describe, hint, same
from ms_dispatch.graph.dims import MAX_DIM
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped, ints, normalize_axes, normalize_axis
from ms_dispatch.program import Tensor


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
    ctx: LoweringContext,
    data: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    for axis, start, length, step in _slices(data.shape, starts, ends, axes, steps):
        data = data.sliced(axis, start, length, step)
    return data


def _parts(size: Dim, split: Shaped | None, count: int | None) -> list[tuple[Dim, Dim]]:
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
    ctx: LoweringContext,
    input: Tensor,
    split: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Tensor, ...]:
    axis = normalize_axis(axis, input.ndim)
    parts = _parts(input.shape[axis], split, num_outputs)
    return tuple(input.sliced(axis, start, length) for start, length in parts)
