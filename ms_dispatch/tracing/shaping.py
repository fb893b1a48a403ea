"""NumPy's functions that reshape, join, split, pad and make arrays, as ONNX ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ms_dispatch.errors import ShapeError
from ms_dispatch.tracing.sizes import dim_of, dims_of
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import TRACED, Tracer, broadcast, lift, node, promoted, traces

TRACED[np.shape] = lambda a: a.shape
TRACED[np.ndim] = lambda a: a.ndim
TRACED[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]


def reshaped(a: Tracer, shape: Any) -> Tracer:
    result: Tracer = node("Reshape", a, dims_of(shape), allowzero=1)
    return result


def _reshaped_view(a: Tracer, shape: Any) -> Tracer:
    """For shapes that differ in axes of size 1, of which NumPy always gives a view."""
    return a.viewed(lambda x: reshaped(x, shape), lambda x, view: reshaped(view, x.dims))


@traces(np.reshape)
def _reshape(a: Tracer, shape: Any, order: str = "C") -> Tracer:
    if order == "F":
        return _transpose(_reshape(_transpose(a), dims_of(shape)[::-1]))
    if order != "C":
        refuse(f"the order {order!r} depends on strides, which a trace does not know")
    return a.viewed(lambda x: reshaped(x, shape))


@traces(np.ravel)
def _ravel(a: Tracer, order: str = "C") -> Tracer:
    return _reshape(a, a.size, order)


@traces(np.expand_dims)
def _expand_dims(a: Tracer, axis: Any) -> Tracer:
    rank = a.ndim + (len(axis) if isinstance(axis, (tuple, list)) else 1)
    added, dims = normalize_axis_tuple(axis, rank), iter(a.dims)
    return _reshaped_view(a, [1 if each in added else next(dims) for each in range(rank)])


@traces(np.squeeze)
def _squeeze(a: Tracer, axis: Any = None) -> Tracer:
    if axis is None:
        return _reshaped_view(a, [dim for dim in a.dims if dim != 1])
    dropped = normalize_axis_tuple(axis, a.ndim)
    if any(a.dims[each] != 1 for each in dropped):
        raise ShapeError("only axes of size 1 can be squeezed out")
    return _reshaped_view(a, [dim for each, dim in enumerate(a.dims) if each not in dropped])


def at_least(rank: int, a: Any) -> Tracer:
    a = lift(a)
    return _reshaped_view(a, [1] * (rank - a.ndim) + list(a.dims))


TRACED[np.atleast_1d] = functools.partial(at_least, 1)
TRACED[np.atleast_2d] = functools.partial(at_least, 2)


@traces(np.transpose)
def _transpose(a: Tracer, axes: Any = None) -> Tracer:
    order = tuple(range(a.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    back = tuple(np.argsort(order).tolist())
    return a.viewed(
        lambda x: node("Transpose", x, perm=order),
        lambda x, view: node("Transpose", view, perm=back),
    )


@traces(np.swapaxes)
def _swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


TRACED[np.matrix_transpose] = lambda x: _swapaxes(x, -1, -2)


@traces(np.moveaxis)
def moveaxis(a: Tracer, source: Any, destination: Any) -> Tracer:
    places = normalize_axis_tuple(destination, a.ndim)
    moved = dict(zip(places, normalize_axis_tuple(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _transpose(a, [moved[at] if at in moved else next(others) for at in range(a.ndim)])


@traces(np.broadcast_to)
def _broadcast_to(array: Tracer, shape: Any) -> Tracer:
    return array.viewed(lambda x: broadcast(x, shape), read_only)


def read_only(parent: Tracer, view: Tracer) -> Tracer:
    refuse("this view is read-only, as it is in NumPy")


@traces(np.flip)
def _flip(m: Tracer, axis: Any = None) -> Any:
    flipped = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(m.ndim))]


def _along(a: Tracer, axis: int, start: Any, stop: Any) -> Any:
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), slice(start, stop))]


@traces(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = promoted(*(lift(x, dtype) for x in arrays))
    if axis is None:
        parts = [_ravel(part) for part in parts]
    return node("Concat", *parts, axis=axis or 0)


@traces(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return _concatenate([_expand_dims(lift(x), axis) for x in arrays], axis, dtype=dtype)


@traces(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    parts = [at_least(1, x) for x in tup]
    return _concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


@traces(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Any:
    return _concatenate([at_least(2, x) for x in tup], dtype=dtype)


@traces(np.column_stack)
def _column_stack(tup: Any) -> Any:
    return _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1)


@traces(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return _concatenate([arr, values], axis)


@traces(np.array_split)
def _array_split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    cuts: Sequence[Any] = indices_or_sections
    if isinstance(cuts, (int, np.integer)):
        count, size = int(cuts), ary.shape[axis]
        longer = 0 if size % count == 0 else size % count
        cuts = [size // count * part + min(part, longer) for part in range(1, count)]
    return [
        _along(ary, axis, start, stop)
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
    ]


@traces(np.split)
def _split(ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    is_count = isinstance(indices_or_sections, (int, np.integer))
    if is_count and ary.shape[axis] % indices_or_sections != 0:
        raise ShapeError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


TRACED[np.hsplit] = lambda ary, sections: _split(ary, sections, int(ary.ndim > 1))
TRACED[np.vsplit] = lambda ary, sections: _split(ary, sections, 0)


@traces(np.roll)
def _roll(a: Tracer, shift: int, axis: int | None = None) -> Any:
    if axis is None:
        return reshaped(_roll(_ravel(a), shift, 0), a.dims)
    if isinstance(axis, (tuple, list)) or isinstance(shift, (tuple, list)):
        refuse("roll is captured along one axis only")
    size = a.shape[axis]
    cut = 0 if size == 0 else -shift % size
    return _concatenate([_along(a, axis, cut, None), _along(a, axis, 0, cut)], axis)


@traces(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        later, earlier = _along(a, axis, 1, None), _along(a, axis, None, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@traces(np.tile)
def _tile(A: Tracer, reps: Any) -> Any:
    counts = dims_of(reps)
    return node("Tile", at_least(len(counts), A), [1] * (A.ndim - len(counts)) + counts)


@traces(np.repeat)
def _repeat(a: Tracer, repeats: Any, axis: int | None = None) -> Any:
    a, axis = (_ravel(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if not isinstance(repeats, (int, np.integer)):
        return np.take(a, np.repeat(np.arange(int(a.dims[axis])), np.asarray(repeats)), axis)
    before, size, after, count = a.dims[:axis], a.dims[axis], a.dims[axis + 1 :], dim_of(repeats)
    spread = broadcast(_expand_dims(a, axis + 1), [*before, size, count, *after])
    return reshaped(spread, [*before, size * count, *after])


@traces(np.pad)
def _pad(array: Tracer, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "wrap") or np.ndim(constant_values) != 0:
        refuse("pad is captured with one constant, or in the modes edge, reflect and wrap")
    widths = np.broadcast_to(np.array(_nested_dims(pad_width), object), (array.ndim, 2))
    if any(width < 0 for width in widths.flat):
        raise ShapeError("pad widths must not be negative")
    filler = lift(lift(constant_values), array.dtype)
    return node("Pad", array, widths.T.ravel().tolist(), filler, mode=mode)


def _nested_dims(sizes: Any) -> Any:
    is_nested = isinstance(sizes, (tuple, list)) or getattr(sizes, "ndim", 0) > 0
    return [_nested_dims(each) for each in sizes] if is_nested else dim_of(sizes)


def _triangle(upper: int, m: Tracer, k: Any = 0) -> Any:
    square = m if m.ndim > 1 else broadcast(m, m.dims * 2)
    return node("Trilu", square, lift(k, np.int64), upper=upper)


TRACED[np.triu] = functools.partial(_triangle, 1)
TRACED[np.tril] = functools.partial(_triangle, 0)


def counting(stop: Any) -> Any:
    """np.arange for a size that may be symbolic."""
    return node("Range", lift(0), lift(stop), lift(1))


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tracer:
    """np.full for sizes that may be symbolic."""
    filler = lift(lift(fill_value), dtype)
    result, real = broadcast(filler, shape), filler.known()
    if real is not None:
        result.materialize = lambda: np.full([int(dim) for dim in dims_of(shape)], real)
    return result


@traces(np.full_like)
def _full_like(a: Tracer, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return full(a.dims if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


@traces(np.zeros_like, np.empty_like)
def _zeros_like(a: Tracer, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return _full_like(a, 0, dtype, shape=shape)


@traces(np.ones_like)
def _ones_like(a: Tracer, dtype: Any = None, *, shape: Any = None) -> Tracer:
    return _full_like(a, 1, dtype, shape=shape)
