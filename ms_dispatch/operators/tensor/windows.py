"""Load and Store, which read and write a strided window as NumPy's basic indexing does.

Each axis has a start and a step. A step of 0 takes one element, which counts from the end where
the start is negative, and drops the axis. Any other takes as many as the next of `sizes` says.
Slide and Frames read overlapping windows along one axis.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, describe, same
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import NeedsValue, Shaped, ints
from ms_dispatch.program import Tensor, merge_axes

#: NumPy's highest rank, and so the most starts that a node has.
_MAX_STARTS = 64


def _window_dims(
    x: Shaped, sizes: Shaped, starts: Sequence[Spec | Array], steps: Sequence[int]
) -> Shape:
    dims = ints(sizes)
    if not x.ndim == len(starts) == len(steps) or len(dims) != sum(step != 0 for step in steps):
        raise ShapeError("each axis needs a start and a step, and a size unless its step is 0")
    if any(start.dtype != np.int64 or start.ndim for start in starts):
        raise ShapeError("a start must be an int64 scalar")
    if any(dim < 0 for dim in dims):
        raise ShapeError(f"{describe(dims)} is no shape")
    return dims


def _cuts(shape: Shape, dims: Shape, steps: Sequence[int]) -> Iterator[tuple[Dim, int, Dim]]:
    """For each axis: its size, the step, and the number of elements that are taken."""
    lengths = iter(dims)
    for size, step in zip(shape, steps, strict=True):
        yield size, step, next(lengths) if step else 1


def _first_index(start: Dim, size: Dim, step: int, length: Dim) -> Dim:
    if length == 0:
        return 0
    start = start + size if step == 0 and start < 0 else start
    if not (0 <= start < size and 0 <= start + step * (length - 1) < size):
        raise ShapeError("an index is out of range")
    return start


def _window_of(x: Array, dims: Shape, starts: Sequence[Array], steps: Sequence[int]) -> Array:
    key: list[int | slice] = []
    for start, (size, step, length) in zip(starts, _cuts(x.shape, dims, steps), strict=True):
        first = int(_first_index(start.item(), size, step, length))
        stop = first + step * int(length)
        key.append(slice(first, stop if stop >= 0 else None, step) if step else first)
    return x[(*key, ...)]


class _Window(NamedTuple):
    """`view` is where the window would lie if the starts that only a run knows were 0."""

    view: Tensor
    starts: list[Tensor]
    #: For each of those: the size and stride of its axis, the step and the length.
    axes: list[Dim]

    @classmethod
    def of(
        cls, x: Tensor, sizes: Tensor, starts: Sequence[Tensor], steps: Sequence[int]
    ) -> _Window:
        dims = ints(sizes)
        offset: Dim = 0
        unknown: list[Tensor] = []
        axes: list[Dim] = []
        cuts = _cuts(x.shape, dims, steps)
        for start, stride, (size, step, length) in zip(starts, x.strides, cuts, strict=True):
            try:
                offset += _first_index(ints(start)[0], size, step, length) * stride
            except NeedsValue:
                unknown.append(start)
                axes += (size, stride, step, length)
        strides = [stride * step for stride, step in zip(x.strides, steps, strict=True) if step]
        return cls(x.view(dims, strides, offset), unknown, axes)

    def beside(self, x: Tensor, other: Tensor) -> tuple[Tensor, list[Dim]]:
        """`other`, which has the window's shape, in as few axes as both allow; and the params."""
        shape, (own, others) = merge_axes(other.shape, [self.view.strides, other.strides])
        return other.view(shape, others), [self.view.offset - x.offset, *own, *self.axes]


def _checked_if_empty(ctx: LoweringContext, result: Tensor) -> list[Tensor]:
    """A task whose outputs are all empty would be skipped, and its check with it."""
    return [result, ctx.allocate(np.bool_, ())] if result.size == 0 else [result]


def _load_shape(x: Spec, sizes: Spec, *starts: Spec, steps: Sequence[int], copy: int = 0) -> Spec:
    return Spec(x.dtype, _window_dims(x, sizes, starts, steps))


@operator("ms_dispatch::Load", shape=_load_shape, operands=range(1, 2 + _MAX_STARTS))
def load(x: Array, sizes: Array, *starts: Array, steps: Sequence[int], copy: int = 0) -> Array:
    """The window's elements. With `copy`, a Program never keeps them as a view."""
    return _window_of(x, _window_dims(x, sizes, starts, steps), starts, steps)


@load.native("any", layouts=ANY_LAYOUT)
def lower_load(
    ctx: LoweringContext,
    x: Tensor,
    sizes: Tensor,
    *starts: Tensor,
    steps: Sequence[int],
    copy: int = 0,
) -> Tensor:
    window = _Window.of(x, sizes, starts, steps)
    if not (window.starts or copy):
        return window.view
    result = ctx.output()
    target, params = window.beside(x, result)
    outputs = _checked_if_empty(ctx, target)
    ctx.call("load_window", [x, *window.starts], outputs, params, looks_up=True)
    return result


def _store_shape(x: Spec, content: Spec, sizes: Spec, *starts: Spec, steps: Sequence[int]) -> Spec:
    dims = _window_dims(x, sizes, starts, steps)
    pairs = zip(content.shape[::-1], dims[::-1], strict=False)
    if content.ndim > len(dims) or not all(same(own, 1) or own in (dim, 1) for own, dim in pairs):
        raise ShapeError(f"{describe(content.shape)} does not broadcast to {describe(dims)}")
    if content.dtype != x.dtype:
        raise ShapeError(f"{content.dtype} cannot be stored in {x.dtype}")
    return Spec(x.dtype, x.shape)


@operator("ms_dispatch::Store", shape=_store_shape, operands=range(2, 3 + _MAX_STARTS))
def store(x: Array, content: Array, sizes: Array, *starts: Array, steps: Sequence[int]) -> Array:
    """`x`, with `content` broadcast into the window."""
    result = x.copy()
    _window_of(result, _window_dims(x, sizes, starts, steps), starts, steps)[...] = content
    return result


@store.native("any", layouts=ANY_LAYOUT)
def lower_store(
    ctx: LoweringContext,
    x: Tensor,
    content: Tensor,
    sizes: Tensor,
    *starts: Tensor,
    steps: Sequence[int],
) -> Tensor:
    result = ctx.output()
    window = _Window.of(result, sizes, starts, steps)
    source, params = window.beside(result, content.broadcast_to(window.view.shape))
    inputs = [ctx.dense(x), source, None, *window.starts]
    ctx.call("store_window", inputs, _checked_if_empty(ctx, result), params)
    return result


def _slide_shape(x: Shaped, width: Shaped, *, axis: int) -> Spec:
    sizes = ints(width)
    if len(sizes) != 1 or not 0 <= axis < x.ndim or not 0 <= sizes[0] <= x.shape[axis]:
        raise ShapeError(f"no window of {describe(sizes)} fits axis {axis} of {describe(x.shape)}")
    count = x.shape[axis] - sizes[0] + 1
    return Spec(x.dtype, (*x.shape[:axis], count, *sizes, *x.shape[axis + 1 :]))


@operator("ms_dispatch::Slide", shape=_slide_shape, operands=(1,))
def slide(x: Array, width: Array, *, axis: int) -> Array:
    """Every window of `width` along `axis`, which becomes two: their starts, and their elements."""
    sizes = _slide_shape(x, width, axis=axis).shape[axis : axis + 2]
    return x.take(np.indices([*map(int, sizes)]).sum(0), axis)


@slide.native("any", layouts=ANY_LAYOUT)
def lower_slide(ctx: LoweringContext, x: Tensor, width: Tensor, *, axis: int) -> Tensor:
    return x.view(ctx.specs[0].shape, (*x.strides[: axis + 1], *x.strides[axis:]))


def _frames_shape(
    x: Spec, *, axis: int, first: int, sizes: Sequence[int], steps: Sequence[int]
) -> Spec:
    return Spec(x.dtype, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@operator("ms_dispatch::Frames", shape=_frames_shape)
def frames(x: Array, *, axis: int, first: int, sizes: Sequence[int], steps: Sequence[int]) -> Array:
    """A Gather whose indices rise by `steps` along the axes of `sizes`. Exports make it."""
    return x.take(first + np.tensordot(steps, np.indices(sizes), 1), axis)
