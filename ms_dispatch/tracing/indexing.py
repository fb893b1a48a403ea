"""Reading and writing `x[key]`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ms_dispatch.graph import Dim, hint
from ms_dispatch.opdef.rules import broadcast_shapes
from ms_dispatch.tracing.calls import call_builtin
from ms_dispatch.tracing.shaping import counting, moveaxis, reshaped
from ms_dispatch.tracing.sizes import dim_of
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, broadcast, lift, node, traces

_FAR = 2**63 - 1


def _is_integer(item: Any) -> bool:
    return isinstance(item, (int, np.integer)) and not isinstance(item, (bool, Tracer))


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, slice) or _is_integer(item)


def _is_traced_integer(item: Any) -> bool:
    return isinstance(item, Tracer) and item.is_scalar and item.dtype.kind in "iu"


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _is_computed_slice(item: Any) -> bool:
    bounds = (item.start, item.stop) if isinstance(item, slice) else ()
    return any(isinstance(bound, Tracer) for bound in bounds)


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _items(x: Tracer, key: Any) -> list[Any]:
    """The key as None, Ellipsis, slices, integers and integer Tracers, with masks spelled out."""
    items: list[Any] = []
    for item in _as_tuple(key):
        index = item if _is_basic(item) else lift(item)
        if not isinstance(index, Tracer):
            items.append(item)
        elif index.dtype.kind in "iu" or (isinstance(item, list) and not item):
            items.append(lift(index, None if index.dtype == np.int32 else np.int64))
        elif index.dtype != bool:
            raise IndexError("arrays used as indices must be of integer or boolean type")
        elif index.ndim == 0 or (mask := index.known()) is None:
            refuse("a mask gives a shape that depends on the data; use np.where")
        else:
            items += map(lift, np.nonzero(mask))
    used = sum(item is not None and item is not ... for item in items)
    if used > x.ndim or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for an array of {x.ndim} dimensions")
    return items


def _spelled_out(x: Tracer, items: list[Any]) -> list[Any]:
    rest = [slice(None)] * (x.ndim - sum(item is not None and item is not ... for item in items))
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *rest, *items[at + 1 :]]


def _bounds(item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """A slice as ONNX's start, end and step."""
    step = 1 if item.step is None else int(item.step)
    start = (0 if step > 0 else -1) if item.start is None else dim_of(item.start)
    end = (_FAR if step > 0 else -_FAR) if item.stop is None else dim_of(item.stop)
    # ONNX clamps a start before the first element to that element; NumPy selects nothing.
    return (
        (0, 0, 1) if step < 0 and item.start is not None and start < -size else (start, end, step)
    )


def _basic(x: Tracer, items: list[Any]) -> Tracer:
    """Applies slices, integers and None. The axes of index arrays stay as they are."""
    cuts: dict[int, tuple[Dim, Dim, int]] = {}
    for axis, item in enumerate(item for item in items if item is not None):
        size = x.dims[axis]
        if isinstance(item, slice) and not _is_whole(item):
            cuts[axis] = _bounds(item, size)
        elif _is_integer(item):
            index = dim_of(item)
            if not -size <= index < size:
                raise IndexError(f"index {hint(index)} is out of bounds for size {hint(size)}")
            index = index + size if index < 0 else index
            cuts[axis] = (index, index + 1, 1)
    if cuts:
        starts, ends, steps = map(list, zip(*cuts.values(), strict=True))
        x = node("Slice", x, starts, ends, list(cuts), steps)
    if not any(item is None or _is_integer(item) for item in items):
        return x
    dims = iter(x.dims)
    shape = [1 if item is None else next(dims) for item in items]
    return reshaped(
        x, [dim for dim, item in zip(shape, items, strict=True) if not _is_integer(item)]
    )


def _advanced(x: Tracer, key_items: list[Any]) -> Tracer:
    # Among index arrays an integer is one too, which decides where their axes go.
    picking = [
        at for at, item in enumerate(key_items) if isinstance(item, Tracer) or _is_integer(item)
    ]
    adjacent = picking[-1] - picking[0] == len(picking) - 1
    items = [lift(item) if _is_integer(item) else item for item in _spelled_out(x, key_items)]
    x = _basic(x, items)
    axes = [axis for axis, item in enumerate(items) if isinstance(item, Tracer)]
    if len(axes) == 1:
        result: Tracer = node("Gather", x, items[axes[0]], axis=axes[0])
        return result
    shape = broadcast_shapes(*(items[axis].dims for axis in axes))
    indices = np.stack([broadcast(lift(items[axis], np.int64), shape) for axis in axes], -1)
    result = node("GatherND", moveaxis(x, axes, range(len(axes))), indices)
    if adjacent:
        places = range(axes[0], axes[0] + len(shape))
        result = moveaxis(result, range(len(shape)), places)
    return result.copy()


def _read(x: Tracer, items: list[Any]) -> Tracer:
    return _basic(x, _spelled_out(x, items)) if all(map(_is_basic, items)) else _advanced(x, items)


def _written(x: Tracer, items: list[Any], content: Tracer) -> Tracer:
    """`x` after a write, found by reading the same key from the numbers of its elements."""
    positions = _read(reshaped(counting(x.size), x.dims), items)
    content = _fitted(lift(content, x.dtype), positions.dims)
    flat = [reshaped(each, each.size) for each in (x, positions, content)]
    return reshaped(node("ScatterElements", *flat), x.dims)


def _fitted(content: Tracer, shape: Any) -> Tracer:
    extra = max(content.ndim - len(shape), 0)
    return broadcast(reshaped(content, content.dims[extra:]) if extra else content, shape)


def _cut_at_computed_bounds(x: Tracer, items: list[Any]) -> Tracer:
    """Applies the slices whose bounds are data. Their sizes may be known only in a run."""
    picking = [item for item in _spelled_out(x, items) if item is not None]
    cuts = {axis: item for axis, item in enumerate(picking) if _is_computed_slice(item)}
    if any(item.step is not None for item in cuts.values()):
        refuse("a slice with a computed bound cannot have a step")
    starts = [lift(0 if item.start is None else item.start) for item in cuts.values()]
    ends = [lift(_FAR if item.stop is None else item.stop) for item in cuts.values()]
    if any(bound.ndim or bound.dtype.kind not in "iu" for bound in (*starts, *ends)):
        raise TypeError("slice indices must be integers")
    bounds = (np.stack(each, dtype=np.int64) for each in (starts, ends))
    part = call_builtin("Slice", x, *bounds, list(cuts))
    return x.viewed(lambda whole: part)


@traces("getitem")
def _getitem(x: Tracer, key: Any) -> Tracer:
    items = _items(x, key)
    if any(map(_is_computed_slice, items)):
        rest = tuple(slice(None) if _is_computed_slice(item) else item for item in _as_tuple(key))
        return _getitem(_cut_at_computed_bounds(x, items), rest)
    # A computed scalar picks a view, as any other integer does.
    given = [0 if _is_traced_integer(item) else item for item in _as_tuple(key)]
    is_scalar = len(given) == x.ndim and all(map(_is_integer, given))
    if is_scalar or not all(map(_is_basic, given)):
        return _read(x, items).copy()
    return x.viewed(
        lambda whole: _read(whole, items), lambda whole, part: _written(whole, items, part)
    )


@traces("setitem")
def _setitem(x: Tracer, key: Any, content: Any) -> None:
    if any(map(_is_computed_slice, _as_tuple(key))):
        refuse("a slice with a computed bound cannot be written to; use start + np.arange(count)")
    content = lift(content, x.dtype)
    if key is ... or (_is_whole(key) and x.ndim):
        x.assign(_fitted(content, x.dims))
    elif isinstance(key, Tracer) and key.dtype == bool and content.ndim == 0:
        if key.dims != x.dims[: key.ndim]:
            raise IndexError("the mask does not match the array's shape")
        mask = reshaped(key, [*key.dims, *[1] * (x.ndim - key.ndim)])
        x.assign(node("Where", mask, content, x))
    else:
        x.assign(_written(x, _items(x, key), content))


@traces(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Any:
    a = lift(a)
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    return _getitem(a, (*[slice(None)] * axis, lift(indices))).copy()


@traces(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, indices = lift(arr), lift(indices, np.int64)
    arr, axis = (
        (arr.reshape(-1), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    )
    if arr.ndim != indices.ndim:
        raise IndexError("the array and the indices must have one number of dimensions")
    others = broadcast_shapes(*((*x.dims[:axis], 1, *x.dims[axis + 1 :]) for x in (arr, indices)))
    arr, indices = (
        broadcast(x, [*others[:axis], x.dims[axis], *others[axis + 1 :]]) for x in (arr, indices)
    )
    return node("GatherElements", arr, indices, axis=axis)
