"""Sorting, searching and counting."""

from __future__ import annotations

import functools
import math

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import maximum
from ms_dispatch.graph.dims import MAX_DIM
from ms_dispatch.tracing import control, views
from ms_dispatch.tracing.aliases import ArrayLike, Integer, ShapeLike
from ms_dispatch.tracing.inference import require_equal
from ms_dispatch.tracing.library.making import full
from ms_dispatch.tracing.library.shaping import along, flat, moveaxis, with_axis
from ms_dispatch.tracing.sizes import dim_of, dims_of
from ms_dispatch.tracing.table import TRACED, traces
from ms_dispatch.tracing.trace import INT64, current, refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    lift,
    node,
    promoted,
    require,
    require_at_least,
    typed_node,
)

#: Up to so many, comparing with each is quicker than sorting and searching.
_FEW_MEMBERS = 8

#: On longer lines NumPy's own sort makes up for the call.
_MAX_NATIVE_SORT = 1024


def _suits_top_k(a: Tracer, axis: int) -> bool:
    size = a.dims[axis]
    is_long = isinstance(size, int) and size > _MAX_NATIVE_SORT
    return a.dtype.kind in "iuf" and a.dtype != np.float16 and not is_long


def _top_k(a: Tracer, axis: int) -> ArrayLike:
    """The rising values, and their indices. Equals keep their order."""
    return node("TopK", a, [a.dims[axis]], dims=a.dims, axis=axis, largest=0)


def _is_stable(kind: str | None, stable: bool | None) -> bool:
    if kind not in (None, "quicksort", "stable", "mergesort") or (kind and stable is not None):
        refuse(f"a sort of the kind {kind!r} is not compiled")
    return bool(stable) or kind in ("stable", "mergesort")


@traces(np.sort)
def sort(
    a: Tracer, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> ArrayLike:
    a, axis = with_axis(a, axis)
    _is_stable(kind, stable)
    if _suits_top_k(a, axis):
        return _top_k(a, axis)[0]
    return typed_node("ms_dispatch::Sort", [a], a.dtype, a.dims, axis=axis)


@traces(np.argsort)
def _argsort(
    a: Tracer, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None
) -> ArrayLike:
    a, at = with_axis(a, axis)
    is_stable = _is_stable(kind, stable)

    def by_numpy() -> Tracer:
        op = "ms_dispatch::ArgSort"
        return typed_node(op, [a], INT64, a.dims, axis=at, stable=int(is_stable))

    if not _suits_top_k(a, at):
        return by_numpy()
    values, indices = _top_k(a, at)
    if is_stable:
        return indices
    # The order in which NumPy leaves equals depends on the CPU, so it is asked where there are any.
    rises = np.all(along(values, at, 1, None) > along(values, at, None, -1))
    return control.branch(control.as_flag(rises), indices.copy, by_numpy)


def _partition(op: str, a: Tracer, kth: ShapeLike, axis: int | None = -1) -> Tracer:
    a, axis = with_axis(a, axis)
    places, dtype = Tracer(current().integers(dims_of(kth))), INT64 if "Arg" in op else a.dtype
    return typed_node(f"ms_dispatch::{op}", [a, places], dtype, a.dims, may_fail=True, axis=axis)


TRACED[np.partition] = functools.partial(_partition, "Partition")
TRACED[np.argpartition] = functools.partial(_partition, "ArgPartition")


@traces(np.searchsorted)
def _searchsorted(a: Tracer, v: Tracer, side: str = "left") -> Tracer:
    if a.ndim != 1:
        raise ShapeError("a vector is searched")
    right = {"left": 0, "right": 1}[side]
    return typed_node("ms_dispatch::SearchSorted", promoted(a, v), INT64, v.dims, right=right)


@traces(np.digitize)
def _digitize(x: Tracer, bins: Tracer, right: bool = False) -> Tracer:
    require(bins[1:] >= bins[:-1])
    return _searchsorted(bins, x, "left" if right else "right")


@traces(np.interp)
def _interp(
    x: Tracer, xp: Tracer, fp: Tracer, left: ArrayLike = None, right: ArrayLike = None
) -> Tracer:
    ends = [None if end is None else lift(end, float) for end in (left, right)]
    if (xp.ndim, fp.ndim) != (1, 1) or any(end is not None and end.ndim for end in ends):
        raise ShapeError("the table must be two vectors")
    require_at_least(require_equal(xp.dims[0], fp.dims[0]), 1)
    inputs = [*(lift(each, float) for each in (x, xp, fp)), *ends]
    return typed_node("ms_dispatch::Interp", inputs, np.dtype(float), x.dims)


@traces(np.bincount)
def _bincount(x: Tracer, /, weights: ArrayLike = None, minlength: Integer = 0) -> Tracer:
    if x.ndim != 1 or not np.can_cast(x.dtype, INT64):
        raise TypeError("a vector of integers is counted")
    x, least = lift(x, INT64), dim_of(minlength)
    require_at_least(least, 0)
    require((x >= 0) & (x < MAX_DIM))
    needed = dim_of(x.max(initial=-1) + 1, low=0)
    is_enough = not isinstance(least, int) or least > 0
    if is_enough and views.is_usual(least - needed):
        needed = least
    if weights is None:
        added = full(x.dims, 1, INT64)
    else:
        # With nothing to count, NumPy gives integers.
        added = lift(weights, float)
        require_at_least(require_equal(*x.dims, *added.dims), 1)
    zeros = full([maximum(needed, least)], 0, added.dtype)
    return typed_node(
        "ScatterElements", [zeros, x, added], zeros.dtype, zeros.dims, reduction="add"
    )


@traces(np.unique)
def _unique(ar: Tracer, *, return_counts: bool = False) -> ArrayLike:
    ordered = sort(flat(ar))
    require_at_least(ordered.dims[0], 1)
    require(ordered[-1] == ordered[-1])
    starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    if return_counts:
        return ordered[starts], np.diff(np.append(starts, ordered.size))
    return ordered[starts]


@traces(np.isin)
def _isin(element: Tracer, test_elements: Tracer) -> ArrayLike:
    members = flat(test_elements)
    count, size = members.dims[0], math.prod(element.dims)
    if isinstance(count, int) and 0 < count <= _FEW_MEMBERS:
        matches = (element == members[at] for at in range(count))
        return functools.reduce(np.logical_or, matches).as_array()
    if (isinstance(size, int) and size <= _FEW_MEMBERS) or not _have_one_order(element, members):
        return (element[..., None] == members).any(-1).as_array()
    element, members = promoted(element, members)
    ordered = sort(members)
    places = _searchsorted(ordered, element)
    # One more member gives every place an element, even where there are none.
    candidates = np.concatenate([ordered, np.zeros(1, ordered.dtype)])[places]
    return ((candidates == element) & (places < ordered.shape[0])).as_array()


def _have_one_order(a: Tracer, b: Tracer) -> bool:
    """Whether they can be sorted in a common type. For int64 and uint64 that would be a float."""
    kinds, common = {a.dtype.kind, b.dtype.kind}, np.result_type(a.dtype, b.dtype).kind
    return common in "iuf" and common in kinds


def _sorted_last(a: Tracer, axis: int | None) -> ArrayLike:
    if isinstance(axis, tuple | list):
        refuse("it is compiled along one axis, or for all elements")
    ordered = sort(flat(a) if axis is None else moveaxis(a, axis, -1))
    require_at_least(ordered.dims[-1], 1)
    return ordered


def _with_axes(result: ArrayLike, a: Tracer, axis: int | None, keepdims: bool) -> ArrayLike:
    reduced = tuple(range(a.ndim)) if axis is None else axis
    return np.expand_dims(result, reduced) if keepdims else result.copy()


@traces(np.median)
def _median(a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> ArrayLike:
    ordered = _sorted_last(a, axis)
    count = ordered.shape[-1]
    middle = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    return _with_axes(np.where(np.isnan(ordered[..., -1]), math.nan, middle), a, axis, keepdims)


@traces(np.quantile)
def _quantile(
    a: Tracer, q: Tracer, axis: int | None = None, *, keepdims: bool = False
) -> ArrayLike:
    if a.dtype != np.float64 or q.dtype != np.float64 or q.ndim > (0 if keepdims else 1):
        refuse("quantiles are compiled for float64")
    require((q >= 0) & (q <= 1))
    ordered = np.moveaxis(_sorted_last(a, axis), -1, 0)
    require(np.isfinite(ordered[0]) & np.isfinite(ordered[-1]))
    place = q * (ordered.shape[0] - 1)
    below = lift(place, INT64)
    low, high = ordered[below], ordered[np.minimum(below + 1, ordered.shape[0] - 1)]
    share = views.reshaped(place - below, [*q.dims, *[1] * (ordered.ndim - 1)])
    result = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return _with_axes(result, a, axis, keepdims)


@traces(np.percentile)
def _percentile(
    a: Tracer, q: Tracer, axis: int | None = None, *, keepdims: bool = False
) -> ArrayLike:
    return _quantile(a, q / 100, axis, keepdims=keepdims)
