"""Reading and writing `x[key]`, with arrays and masks in the key."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ms_dispatch.graph import Array, Shape, Spec, Value, same
from ms_dispatch.graph.traced import Coverage
from ms_dispatch.opdef.rules import as_tuple
from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike, Index, Integer, ShapeLike
from ms_dispatch.tracing.inference import broadcast_dims, require_equal
from ms_dispatch.tracing.library.making import counting
from ms_dispatch.tracing.library.shaping import flat, moveaxis, with_axis
from ms_dispatch.tracing.table import TRACED, traces, traces_view
from ms_dispatch.tracing.trace import INT64, current, refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    broadcast,
    is_weak,
    lift,
    node,
    require,
    typed_node,
)
from ms_dispatch.tracing.trials import Trial


def _coordinates(mask: Tracer) -> Tracer:
    """Those of the true elements, as a row for each axis."""
    trace, mask = current(), lift(mask, bool)
    if not mask.ndim:
        refuse("a mask without axes is not compiled")
    known = np.zeros([0] * mask.ndim) if same(mask.spec.size, 0) else mask.known()
    if known is not None:
        return lift(np.array(np.nonzero(known)))

    def locate() -> Value:
        (found,) = trace.append("NonZero", [mask.value], [Spec(INT64, ())]).writes()
        trace.types[found].shape = (mask.ndim, trace.size_of_axis(found, 1))
        return found

    return Tracer(trace.cached(("NonZero", mask.value), locate))


@traces(np.nonzero)
def nonzero(a: Tracer) -> tuple[Tracer, ...]:
    found = _coordinates(a)
    if a.ndim == 1:
        return (views.reshaped(found, found.dims[1:]),)
    return tuple(views.index(found, [axis]).copy() for axis in range(a.ndim))


TRACED[np.flatnonzero] = lambda a: nonzero(flat(lift(a)))[0]
TRACED[np.argwhere] = lambda a: _coordinates(lift(a)).T


def _index_array(item: Index) -> Tracer:
    index = lift(item, INT64 if isinstance(item, list) and not item else None)
    if index.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer or boolean type")
    return index


class _Selection(NamedTuple):
    """A key with arrays in it: they pick along these axes of a view."""

    view: Tracer
    axes: list[int]
    indices: list[Tracer]
    #: The shape that the indices broadcast to, and the axis of the result at which it stands.
    shape: Shape
    place: int

    @property
    def leading(self) -> Tracer:
        """The view, with the picked axes first."""
        return moveaxis(self.view, self.axes, range(len(self.axes)))

    @property
    def tuples(self) -> Tracer:
        return lift(np.stack([broadcast(index, self.shape) for index in self.indices], -1))

    @property
    def places(self) -> range:
        return range(self.place, self.place + len(self.shape))

    def pick_first(self, view: Array, *indices: Array) -> Any:
        """Indexes a real array in the same manner, with zeros for indices."""
        picks = dict(zip(self.axes, map(np.zeros_like, indices), strict=True))
        key: list[Any] = [picks.get(axis, slice(None)) for axis in range(view.ndim)]
        if self.place != self.axes[0]:
            key.insert(self.axes[0] + 1, ...)
        return view[tuple(key)]


def _selection(x: Tracer, key: Sequence[Index]) -> _Selection:
    # Among index arrays an integer is one too, which decides where their axes go.
    is_picking = [not views.is_basic(item) or views.is_integer(item) for item in key]
    picking = [at for at, picks in enumerate(is_picking) if picks]
    items: list[Index] = []
    masked: dict[int, Integer] = {}
    for item, picks in zip(key, is_picking, strict=True):
        index = _index_array(item) if picks else None
        if index is not None and index.dtype == bool:
            for positions, size in zip(nonzero(index), index.dims, strict=True):
                masked[id(positions)] = size
                items.append(positions)
        elif index is not None:
            items.append(lift(index, INT64))
            items[-1].strides = index.strides
        else:
            items.append(item)
    items = views.spelled_out(items, x.ndim)
    axes = [axis for axis, item in enumerate(items) if isinstance(item, Tracer)]
    view = views.index(x, [slice(None) if at in axes else item for at, item in enumerate(items)])
    for axis in axes:
        if id(items[axis]) in masked:
            require_equal(masked[id(items[axis])], view.dims[axis])
    indices = [items[axis] for axis in axes]
    shape = broadcast_dims(*(index.dims for index in indices))
    is_adjacent = picking[-1] - picking[0] == len(picking) - 1
    return _Selection(view, axes, indices, shape, axes[0] if is_adjacent else 0)


@traces("getitem")
def get_item(x: Tracer, key: Index) -> Tracer:
    items = as_tuple(key)
    if all(map(views.is_basic, items)):
        return views.index(x, items)
    chosen = _selection(x, items)
    if len(chosen.axes) == 1:
        result: Tracer = node("Gather", chosen.view, chosen.indices[0], axis=chosen.axes[0])
    else:
        source = chosen.leading
        dims = (*chosen.shape, *source.dims[len(chosen.axes) :])
        result = typed_node("GatherND", [source, chosen.tuples], x.dtype, dims, may_fail=True)
        result = moveaxis(result, range(len(chosen.shape)), chosen.places).copy()
    if not result.ndim and any(item is ... for item in items):
        return result.as_array()
    if result.ndim > 1:
        Trial(chosen.pick_first, [chosen.view, *chosen.indices]).lay_out(result)
    return result


def _assignable(content: ArrayLike, dtype: np.dtype[Any]) -> Tracer:
    """NumPy casts an array silently, but may raise for a scalar that the type cannot hold."""
    if not is_weak(content) and not isinstance(content, list | tuple) and dtype.kind in "iu":
        scalar = lift(content)
        if scalar.is_scalar and not np.can_cast(scalar.dtype, dtype):
            limits = np.iinfo(dtype)
            require((scalar >= limits.min) & (scalar < float(limits.max + 1)))
    return lift(content, dtype).copy()


def _in_whole_array(chosen: _Selection) -> tuple[Tracer, Tracer]:
    """The array that the view is cut from, and tuples that index its leading axes.

    A write through these copies nothing. They run over the picks, and then over the slices.
    """
    window = chosen.view.window
    if window is None or window.cuts is None:
        return chosen.leading, chosen.tuples
    whole, cuts = window.parent, window.cuts
    kept = [axis for axis, cut in enumerate(cuts) if cut.step]
    picks = {kept[axis]: index for axis, index in zip(chosen.axes, chosen.indices, strict=True)}
    partial = [axis for axis, cut in enumerate(cuts) if not cut.is_whole(whole.dims[axis])]
    depth = max((*picks, *partial)) + 1
    sliced = [axis for axis in kept if axis < depth and axis not in picks]
    columns: list[ArrayLike] = []
    for axis, cut in enumerate(cuts[:depth]):
        index: ArrayLike = lift(0)
        if axis in sliced:
            index = counting(cut.length)[(..., *[None] * sliced[::-1].index(axis))]
        elif axis in picks:
            index = picks[axis][(..., *[None] * len(sliced))]
            if axis in partial:
                length = lift(cut.length)
                require((index >= -length) & (index < length))
                index = np.where(index < 0, index + length, index)
        columns.append(lift(cut.start) + index * cut.step if axis in partial else index)
    shape = [*chosen.shape, *(cuts[axis].length for axis in sliced)]
    return whole, lift(np.stack([broadcast(column, shape) for column in columns], -1))


def _scatter(x: Tracer, key: Sequence[Index], content: Tracer, reduction: str = "none") -> None:
    chosen = _selection(x, key)
    rest = [dim for axis, dim in enumerate(chosen.view.dims) if axis not in chosen.axes]
    dims = (*rest[: chosen.place], *chosen.shape, *rest[chosen.place :])
    updates = broadcast(views.without_leading_axes(content, len(dims)), dims)
    updates = moveaxis(updates, chosen.places, range(len(chosen.shape)))
    target, tuples = _in_whole_array(chosen)
    updates = views.reshaped(updates, [*tuples.dims[:-1], *target.dims[int(tuples.dims[-1]) :]])
    inputs = [target, tuples, updates]
    scattered = typed_node(
        "ScatterND", inputs, x.dtype, target.dims, may_fail=True, reduction=reduction
    )
    target.assign(scattered, Coverage.STORED)


@traces("setitem")
def set_item(x: Tracer, key: Index, content: ArrayLike) -> None:
    if x.is_scalar:
        raise TypeError("a NumPy scalar cannot be written to")
    items, content = as_tuple(key), _assignable(content, x.dtype)
    if all(map(views.is_basic, items)):
        views.store(x, items, content)
    elif isinstance(key, Tracer) and key.dtype == bool and key.ndim > 0 and not content.ndim:
        for size, own in zip(key.dims, x.dims[: key.ndim], strict=True):
            require_equal(size, own)
        mask = views.reshaped(key, [*x.dims[: key.ndim], *[1] * (x.ndim - key.ndim)])
        x.assign(lift(np.where(mask, content, x)), Coverage.MASKED)
    elif isinstance(key, Tracer) and key.dtype == bool and key.ndim == x.ndim and content.ndim > 1:
        raise TypeError("a mask is assigned a scalar or a vector")
    else:
        _scatter(x, items, content)


@traces(np.add.at)
def _add_at(a: Tracer, indices: ArrayLike, b: ArrayLike, /) -> None:
    if np.result_type(a.dtype, lift(b).dtype) != a.dtype or a.dtype.kind not in "iuf":
        refuse("np.add.at is compiled where the sums have the array's dtype")
    if all(map(views.is_basic, as_tuple(indices))):
        set_item(a, indices, get_item(a, indices) + lift(b))
    else:
        _scatter(a, as_tuple(indices), lift(b, a.dtype).copy(), "add")


@traces(np.take)
def take(a: Tracer, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise") -> Tracer:
    a, axis = with_axis(a, axis)
    places: ArrayLike = lift(_index_array(indices), INT64)
    if mode != "raise":
        size = a.shape[axis]
        places = {"wrap": places % size, "clip": np.clip(places, 0, size - 1)}[mode]
    return lift(node("Gather", a, places, axis=axis))


def _along_axis(arr: Tracer, indices: Tracer, axis: int) -> tuple[ArrayLike, ...]:
    if arr.ndim != indices.ndim or indices.dtype.kind not in "iu":
        raise IndexError("the indices must be integers with the array's number of dimensions")
    axis = normalize_axis_index(axis, arr.ndim)
    return tuple(
        indices if at == axis else counting(size)[(..., *[None] * (arr.ndim - 1 - at))]
        for at, size in enumerate(arr.dims)
    )


@traces(np.take_along_axis)
def _take_along_axis(arr: Tracer, indices: Tracer, axis: int | None = -1) -> Tracer:
    arr, axis = with_axis(arr, axis)
    return get_item(arr, _along_axis(arr, indices, axis))


@traces(np.put_along_axis)
def _put_along_axis(arr: Tracer, indices: Tracer, values: ArrayLike, axis: int) -> None:
    set_item(arr, _along_axis(arr, indices, axis), values)


@traces(np.fill_diagonal)
def _fill_diagonal(a: Tracer, val: ArrayLike) -> None:
    if a.ndim != 2 or lift(val).ndim:
        refuse("fill_diagonal is compiled for a matrix and a scalar")
    set_item(a, counting(a.dims[0])[:, None] == counting(a.dims[1]), val)


@traces_view(np.ix_)
def _ix(*vectors: ArrayLike) -> tuple[Tracer, ...]:
    indices = [*map(_index_array, vectors)]
    if any(index.ndim != 1 for index in indices):
        raise ValueError("cross index must be 1 dimensional")
    indices = [nonzero(index)[0] if index.dtype == bool else index for index in indices]
    count = len(indices)
    return tuple(x[(*[None] * at, ..., *[None] * (count - 1 - at))] for at, x in enumerate(indices))


@traces(np.unravel_index)
def _unravel_index(indices: Tracer, shape: ShapeLike) -> tuple[ArrayLike, ...]:
    rest: ArrayLike = lift(_index_array(indices), INT64)
    coordinates = []
    for size in reversed(shape if isinstance(shape, tuple | list) else [shape]):
        require(lift(size) > 0)
        coordinates.append(rest % size)
        rest = rest // size
    require(rest == 0)
    return tuple(coordinates[::-1])


@traces(np.delete)
def _delete(arr: Tracer, obj: Index, axis: int | None = None) -> Tracer:
    arr, axis = with_axis(arr, axis)
    kept = broadcast(lift(True), [arr.dims[axis]])
    set_item(kept, obj, False)
    return take(arr, nonzero(kept)[0], axis)
