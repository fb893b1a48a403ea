"""NumPy's functions that reshape, join, split and pad arrays, as ONNX ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import same
from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike, Axes, Index, Integer, ShapeLike
from ms_dispatch.tracing.inference import require_equal
from ms_dispatch.tracing.sizes import dim_of, dims_of
from ms_dispatch.tracing.strides import c_order
from ms_dispatch.tracing.table import TRACED, traces, traces_view
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    broadcast,
    lift,
    node,
    promoted,
    require,
    require_at_least,
)
from ms_dispatch.tracing.views import regrouped, reshaped

TRACED[np.shape] = lambda a: lift(a).shape
TRACED[np.ndim] = lambda a: lift(a).ndim
TRACED[np.size] = lambda a, axis=None: lift(a).size if axis is None else lift(a).shape[axis]


def flat(a: Tracer) -> Tracer:
    """The elements as a vector of their own."""
    return reshaped(a, [a.size])


def with_axis(a: Tracer, axis: int | None) -> tuple[Tracer, int]:
    """The array and an axis of it, for a function to which None means all elements in a row."""
    return (flat(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


@traces_view(np.reshape)
def _reshape(a: Tracer, shape: ShapeLike, order: str = "C") -> Tracer:
    if order == "F":
        return _transpose(_reshape(_transpose(a), dims_of(shape)[::-1]))
    if order != "C":
        refuse(f"reading an array in the order {order!r} is not compiled")
    return a if a.is_scalar and not dims_of(shape) else views.reshape(a, shape)


@traces_view(np.ravel)
def _ravel(a: Tracer, order: str = "C") -> Tracer:
    if order == "F":
        return _ravel(_transpose(a))
    if order != "C" or a.is_dense:
        return _reshape(a, a.size, order)
    result = a.viewed(flat, None, (np.ravel,))
    result.strides = c_order(1)
    return result


@traces_view(np.expand_dims)
def _expand_dims(a: Tracer, axis: Axes) -> Tracer:
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    added, dims = normalize_axis_tuple(axis, rank), iter(a.dims)
    return regrouped(a, [1 if each in added else next(dims) for each in range(rank)])


@traces_view(np.squeeze)
def _squeeze(a: Tracer, axis: Axes = None) -> Tracer:
    if axis is None:
        dropped = tuple(at for at, dim in enumerate(a.dims) if dim == 1)
    else:
        dropped = normalize_axis_tuple(axis, a.ndim)
    for at in dropped:
        require_equal(a.dims[at], 1)
    return regrouped(a, [x for at, x in enumerate(a.dims) if at not in dropped]) if dropped else a


def at_least(rank: int, a: Tracer, /) -> Tracer:
    return a if a.ndim >= rank else regrouped(a, [1] * (rank - a.ndim) + list(a.dims))


traces_view(np.atleast_1d)(functools.partial(at_least, 1))
traces_view(np.atleast_2d)(functools.partial(at_least, 2))


@traces_view(np.transpose)
def _transpose(a: Tracer, axes: Axes = None) -> Tracer:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return a if a.is_scalar else views.transposed(a, order)


@traces_view(np.swapaxes)
def _swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return _transpose(a, order)


traces_view(np.matrix_transpose)(lambda x: _swapaxes(lift(x), -1, -2))


@traces_view(np.moveaxis)
def moveaxis(a: Tracer, source: Axes, destination: Axes) -> Tracer:
    places = normalize_axis_tuple(destination, a.ndim)
    moved = dict(zip(places, normalize_axis_tuple(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _transpose(a, [moved[at] if at in moved else next(others) for at in range(a.ndim)])


@traces_view(np.broadcast_to)
def _broadcast_to(array: Tracer, shape: ShapeLike) -> Tracer:
    view = array.viewed(
        lambda x: broadcast(x, shape), views.read_only, (np.broadcast_to, tuple(dims_of(shape)))
    )
    axes = range(array.ndim - view.ndim, array.ndim)
    kept = [at if at >= 0 and not same(array.dims[at], 1) else None for at in axes]
    view.strides = array.strides.picked(kept, is_packed=False)
    return view


@traces_view(np.flip)
def _flip(m: Tracer, axis: Axes = None) -> ArrayLike:
    flipped = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(m.ndim))]


traces_view(np.fliplr)(lambda m: lift(m)[:, ::-1])
traces_view(np.flipud)(lambda m: lift(m)[::-1])


def along(a: Tracer, axis: int, start: Integer, stop: Integer) -> ArrayLike:
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), slice(start, stop))]


def _joinable(part: ArrayLike, dtype: DTypeLike | None) -> Tracer:
    """A part in the `dtype=` of a join, if there is one."""
    array = lift(part)
    if dtype is not None and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"{array.dtype} cannot be joined as {dtype}")
    return lift(array, dtype)


@traces(np.concatenate)
def _concatenate(
    arrays: ArrayLike, axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> ArrayLike:
    if isinstance(arrays, Tracer) and arrays.ndim > 1 and axis == 0 and dtype is None:
        return reshaped(arrays, [arrays.dims[0] * arrays.dims[1], *arrays.dims[2:]])
    parts = promoted(*(_joinable(x, dtype) for x in arrays))
    if axis is None:
        return node("Concat", *map(flat, parts), axis=0)
    return node("Concat", *parts, axis=normalize_axis_index(axis, parts[0].ndim))


@traces(np.stack)
def _stack(arrays: ArrayLike, axis: int = 0, *, dtype: DTypeLike | None = None) -> ArrayLike:
    if isinstance(arrays, Tracer):
        require_at_least(arrays.dims[0], 1)
        return moveaxis(_joinable(arrays, dtype), 0, axis)
    return _concatenate([_expand_dims(lift(x), axis) for x in arrays], axis, dtype=dtype)


@traces(np.hstack)
def _hstack(tup: ArrayLike, *, dtype: DTypeLike | None = None) -> ArrayLike:
    if isinstance(tup, Tracer) and tup.ndim in (1, 2):
        return flat(_joinable(tup, dtype))
    parts = [at_least(1, lift(x)) for x in tup]
    return _concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


@traces(np.vstack)
def _vstack(tup: ArrayLike, *, dtype: DTypeLike | None = None) -> ArrayLike:
    if isinstance(tup, Tracer) and tup.ndim > 1:
        return _stack(tup, dtype=dtype) if tup.ndim == 2 else _concatenate(tup, dtype=dtype)
    return _concatenate([at_least(2, lift(x)) for x in tup], dtype=dtype)


@traces(np.dstack)
def _dstack(tup: ArrayLike) -> ArrayLike:
    parts = [at_least(2, lift(x)) for x in tup]
    return _concatenate([x[..., None] if x.ndim == 2 else x for x in parts], 2)


@traces(np.block)
def _block(arrays: ArrayLike) -> ArrayLike:
    rows = [[*map(lift, row)] if isinstance(row, list) else [] for row in arrays]
    has_matrices = all(row and max(x.ndim for x in row) <= 2 for row in rows)
    if not isinstance(arrays, list) or not has_matrices:
        refuse("block is compiled for a list of lists of matrices")
    if any(isinstance(x, list | tuple) for row in arrays for x in row):
        refuse("block is compiled for two levels of lists")
    return _concatenate([_concatenate([at_least(2, x) for x in row], 1) for row in rows])


@traces(np.insert)
def _insert(arr: Tracer, obj: Index, values: ArrayLike) -> ArrayLike:
    if not views.is_integer(obj) or lift(values).ndim > 1:
        refuse("insert is compiled for one position in the flattened array")
    line = flat(arr)
    require_at_least(line.dims[0], dim_of(obj))
    require_at_least(line.dims[0], -dim_of(obj))
    return _concatenate([line[:obj], at_least(1, lift(values, arr.dtype)), line[obj:]])


@traces(np.column_stack)
def _column_stack(tup: ArrayLike) -> ArrayLike:
    return _concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(lift, tup)], 1)


@traces(np.append)
def _append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> ArrayLike:
    return _concatenate([arr, values], axis)


@traces_view(np.array_split)
def _array_split(ary: Tracer, indices_or_sections: ShapeLike, axis: int = 0) -> list[ArrayLike]:
    cuts: Sequence[Integer] = indices_or_sections
    if views.is_integer(cuts):
        count, size = int(indices_or_sections), ary.shape[axis]
        if count < 1:
            raise ShapeError("there must be at least one section")
        longer = 0 if size % count == 0 else size % count
        cuts = [size // count * part + min(part, longer) for part in range(1, count)]
    return [
        along(ary, axis, start, stop) for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
    ]


@traces_view(np.split)
def _split(ary: Tracer, indices_or_sections: ShapeLike, axis: int = 0) -> list[ArrayLike]:
    is_count = views.is_integer(indices_or_sections)
    if is_count and ary.shape[axis] % indices_or_sections != 0:
        raise ShapeError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


TRACED[np.hsplit] = lambda ary, sections: _split(ary, sections, int(ary.ndim > 1))
TRACED[np.vsplit] = lambda ary, sections: _split(ary, sections, range(ary.ndim - 1)[0])


@traces(np.roll)
def _roll(a: Tracer, shift: ShapeLike, axis: Axes = None) -> ArrayLike:
    if axis is None:
        return reshaped(_roll(flat(a), shift, 0), a.dims).as_array()
    if isinstance(axis, tuple | list):
        shifts = shift if isinstance(shift, tuple | list) else [shift] * len(axis)
        for each, at in zip(shifts, axis, strict=True):
            a = _roll(a, each, at)
        return a
    size = a.dims[axis]
    cut = 0 if same(size, 0) else -dim_of(shift) % size
    return _concatenate([along(a, axis, cut, None), along(a, axis, 0, cut)], axis)


@traces(np.diff)
def _diff(
    a: Tracer, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> ArrayLike:
    if n < 1:
        refuse("diff is compiled for an order of at least 1")
    edge = [1 if at == normalize_axis_index(axis, a.ndim) else x for at, x in enumerate(a.dims)]
    parts = [lift(x) for x in (prepend, a, append) if x is not None]
    a = _concatenate([x if x.ndim else broadcast(x, edge) for x in parts], axis) if parts[1:] else a
    for _ in range(n):
        later, earlier = along(a, axis, 1, None), along(a, axis, None, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@traces(np.tile)
def _tile(A: Tracer, reps: ShapeLike) -> ArrayLike:
    counts = dims_of(reps)
    A, counts = at_least(len(counts), A), [1] * (A.ndim - len(counts)) + counts
    pairs = list(zip(counts, A.dims, strict=True))
    spread = reshaped(A, [each for dim in A.dims for each in (1, dim)])
    tiles = broadcast(spread, [each for pair in pairs for each in pair])
    return reshaped(tiles, [count * dim for count, dim in pairs])


@traces(np.repeat)
def _repeat(a: Tracer, repeats: ArrayLike, axis: int | None = None) -> ArrayLike:
    a, axis = with_axis(a, axis)
    if not views.is_integer(repeats):
        counts = broadcast(lift(repeats), [a.dims[axis]])
        require(counts >= 0)
        places = TRACED[np.arange](counts.sum())
        return np.take(a, np.searchsorted(counts.cumsum(), places, "right"), axis)
    before, size, after, count = a.dims[:axis], a.dims[axis], a.dims[axis + 1 :], dim_of(repeats)
    spread = broadcast(_expand_dims(a, axis + 1), [*before, size, count, *after])
    return reshaped(spread, [*before, size * count, *after])


@traces(np.pad)
def _pad(
    array: Tracer, pad_width: ShapeLike, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> ArrayLike:
    if mode not in ("constant", "edge", "reflect", "wrap") or np.ndim(constant_values) != 0:
        refuse("pad is compiled with one constant, or in the modes edge, reflect and wrap")
    widths = np.broadcast_to(np.array(_nested_dims(pad_width), object), (array.ndim, 2))
    for width in widths.flat:
        require_at_least(width, 0)
    dims = [before + dim + after for dim, (before, after) in zip(array.dims, widths, strict=True)]
    for dim in array.dims if mode != "constant" else ():
        require_at_least(dim, 1)
    filler = lift(lift(constant_values), array.dtype)
    return node("Pad", array, widths.T.ravel().tolist(), filler, dims=dims, mode=mode)


def _nested_dims(sizes: ShapeLike) -> ShapeLike:
    is_nested = isinstance(sizes, tuple | list) or getattr(sizes, "ndim", 0) > 0
    return [_nested_dims(each) for each in sizes] if is_nested else dim_of(sizes)


def _triangle(upper: int, m: Tracer, k: Integer = 0) -> ArrayLike:
    square = m if m.ndim > 1 else broadcast(m, m.dims * 2)
    return node("Trilu", square, lift(k, np.int64), dims=square.dims, upper=upper)


TRACED[np.triu] = functools.partial(_triangle, 1)
TRACED[np.tril] = functools.partial(_triangle, 0)
