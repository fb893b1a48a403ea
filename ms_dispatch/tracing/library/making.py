"""NumPy's functions that make arrays, or convert to them."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch.graph import Dim, ceil_div, maximum
from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike, Integer, ShapeLike
from ms_dispatch.tracing.sizes import dim_of, dims_of, length_of_range, size_of
from ms_dispatch.tracing.strides import c_order
from ms_dispatch.tracing.table import TRACED, traces, traces_view
from ms_dispatch.tracing.trace import INT64, refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    broadcast,
    is_weak,
    lift,
    node,
    require,
    require_at_least,
)


def counting(stop: Integer) -> Tracer:
    """np.arange for a size that may be symbolic."""
    dim = dim_of(stop)
    if isinstance(dim, int) and dim <= 4096:
        return lift(np.arange(dim))
    return _range(0, dim, 1)


def _range(start: Dim, stop: Dim, step: int) -> Tracer:
    count = length_of_range(start, stop, step)
    return lift(node("Range", *map(lift, (start, stop, step)), dims=[count]))


@traces(np.full)
def full(shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    return broadcast(lift(fill_value, dtype), shape).as_array()


def _filled(number: int, shape: ShapeLike, dtype: DTypeLike | None = None) -> Tracer:
    return full(shape, number, float if dtype is None else dtype)


TRACED[np.zeros] = TRACED[np.empty] = functools.partial(_filled, 0)
TRACED[np.ones] = functools.partial(_filled, 1)


@traces(np.full_like)
def _full_like(
    a: Tracer, fill_value: ArrayLike, dtype: DTypeLike | None = None, *, shape: ShapeLike = None
) -> Tracer:
    return full(a.dims if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


@traces(np.zeros_like, np.empty_like)
def _zeros_like(a: Tracer, dtype: DTypeLike | None = None, *, shape: ShapeLike = None) -> Tracer:
    return _full_like(a, 0, dtype, shape=shape)


@traces(np.ones_like)
def _ones_like(a: Tracer, dtype: DTypeLike | None = None, *, shape: ShapeLike = None) -> Tracer:
    return _full_like(a, 1, dtype, shape=shape)


@traces(np.arange)
def arange(*terms: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    start, stop, step = {1: (0, *terms, 1), 2: (*terms, 1)}.get(len(terms), terms)
    if all(map(views.is_integer, terms)):
        if any(lift(term).dtype == np.uint64 for term in terms):
            refuse("arange of uint64 is not compiled")
        if type(step) is int and step:
            return lift(_range(dim_of(start), dim_of(stop), step), dtype)
        require_at_least(dim_of(step), 1)
        count = maximum(ceil_div(dim_of(stop) - dim_of(start), dim_of(step)), 0)
        return lift(counting(count) * lift(step, INT64) + lift(start, INT64), dtype)
    if any(lift(x).dtype not in (INT64, float) for x in terms) or np.dtype(dtype) != float:
        refuse("arange of fractions is compiled for float64")
    first, last, stride = (lift(term, float) for term in (start, stop, step))
    steps = np.ceil((last - first) / stride)
    require(abs(steps) < 2.0**31)
    count = dim_of(lift(np.maximum(steps, 0), INT64), low=0)
    return lift(first + counting(count) * ((first + stride) - first))


@traces(np.linspace)
def _linspace(
    start: ArrayLike, stop: ArrayLike, num: Integer = 50, endpoint: bool = True
) -> ArrayLike:
    if any(lift(x).ndim or lift(x).dtype not in (INT64, float) for x in (start, stop)):
        refuse("linspace is compiled for numbers in float64")
    first, last, count = lift(start, float), lift(stop, float), dim_of(num)
    require_at_least(count, 2)
    places = counting(count)
    points = places * ((last - first) / size_of(count - 1 if endpoint else count)) + first
    return np.where(places == size_of(count - 1), last, points) if endpoint else points


def _above_diagonal(rows: Integer, columns: Integer) -> ArrayLike:
    columns = rows if columns is None else columns
    for size in dims_of((rows, columns)):
        require_at_least(size, 0)
    return counting(columns) - counting(rows)[:, None]


@traces(np.eye)
def eye(N: Integer, M: Integer = None, k: Integer = 0, dtype: DTypeLike | None = float) -> Tracer:
    return lift(_above_diagonal(N, M) == k, np.dtype(dtype))


@traces(np.tri)
def _tri(N: Integer, M: Integer = None, k: Integer = 0, dtype: DTypeLike | None = float) -> Tracer:
    return lift(_above_diagonal(N, M) <= k, np.dtype(dtype))


TRACED[np.identity] = lambda n, dtype=float: eye(n, dtype=dtype)


@traces(np.meshgrid)
def _meshgrid(*xi: ArrayLike, indexing: str = "xy") -> tuple[Tracer, ...]:
    vectors, axes = [*map(lift, xi)], list(range(len(xi)))
    if {"xy": True, "ij": False}[indexing]:
        axes[:2] = axes[1::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        broadcast(views.reshaped(x, [x.size if at == axis else 1 for at in range(len(xi))]), shape)
        for x, axis in zip(vectors, axes, strict=True)
    )


@traces_view(np.asarray, np.asanyarray)
def _asarray(a: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    if is_weak(a) or isinstance(a, list | tuple):
        return lift(a, dtype).copy().as_array()
    return lift(a, dtype).as_array()


@traces(np.array)
def _array(
    object: ArrayLike, dtype: DTypeLike | None = None, *, copy: object = True, ndmin: int = 0
) -> Tracer:
    if copy is not True:
        refuse("np.array is compiled where it copies")
    array = lift(object, dtype)
    return views.reshaped(array, [*[1] * (ndmin - array.ndim), *array.dims]).as_array()


@traces_view(np.ascontiguousarray)
def _contiguous(a: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    array = _asarray(a, dtype)
    if not array.ndim:
        return views.regrouped(array, [1])
    if array.is_dense:
        return array
    result = array.viewed(Tracer.copy, None, (np.ascontiguousarray,))
    result.strides = c_order(result.ndim)
    return result


@traces(np.copy)
def _copy(a: Tracer, order: str = "K") -> Tracer:
    return a.as_array()
