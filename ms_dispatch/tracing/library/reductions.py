"""NumPy's reductions and scans, as ONNX ops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from ms_dispatch.graph.dims import bounds
from ms_dispatch.tracing.aliases import ArrayLike, Axes, Integer
from ms_dispatch.tracing.library.complex_numbers import linear
from ms_dispatch.tracing.sizes import dim_of, size_of
from ms_dispatch.tracing.table import TRACED, Translation, traces
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import Tracer, lift, node, require_at_least


def axes_of(a: Tracer, axis: Axes) -> list[int]:
    is_whole = axis is None or (a.ndim == 0 and axis in (0, -1))
    return list(range(a.ndim) if is_whole else normalize_axis_tuple(axis, a.ndim))


def _count(a: Tracer, axis: Axes) -> Integer:
    return size_of(math.prod(a.dims[each] for each in axes_of(a, axis)))


def _reduce(op: str, a: Tracer, axis: Axes, keepdims: bool) -> ArrayLike:
    axes = axes_of(a, axis)
    if a.dtype.kind == "c":
        if op not in ("ReduceSum", "ReduceMean"):
            refuse("this reduction of complex numbers is not compiled")
        return linear(lambda part: _reduce(op, part, axis, keepdims), a)
    dims = [1 if at in axes else dim for at, dim in enumerate(a.dims) if keepdims or at not in axes]
    return node(op, a, axes, dims=dims, keepdims=int(keepdims)) if axes else a.copy()


def _result_dtype(function: Translation, a: Tracer, dtype: DTypeLike | None) -> np.dtype[Any]:
    result: np.dtype[Any] = function(np.ones(1, a.dtype), dtype=dtype).dtype
    return result


def _accumulated(op: str, function: Translation) -> Translation:
    def reduce(
        a: Tracer, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> ArrayLike:
        dtype = _result_dtype(function, a, dtype)
        working = {"float16": np.float32, "bool": np.int64}.get(dtype.name, dtype)
        return lift(_reduce(op, lift(lift(a, dtype), working), axis, keepdims), dtype)

    return reduce


def _extreme(op: str, combine: Translation) -> Translation:
    def reduce(
        a: Tracer, axis: Axes = None, *, keepdims: bool = False, initial: ArrayLike = None
    ) -> ArrayLike:
        if initial is None:
            require_at_least(dim_of(_count(a, axis)), 1)
        working = np.int32 if a.dtype == bool else a.dtype
        result = lift(_reduce(op, lift(a, working), axis, keepdims), a.dtype)
        return result if initial is None else combine(result, lift(initial, a.dtype))

    return reduce


def _position(op: str) -> Translation:
    def find(a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> ArrayLike:
        if a.dtype.kind == "c":
            refuse("complex numbers are not ordered in compiled code")
        a = lift(a, np.int32 if a.dtype == bool else None)
        if axis is not None:
            return node(op, a, axis=normalize_axis_index(axis, a.ndim), keepdims=int(keepdims))
        position = node(op, a.reshape(-1), axis=0, keepdims=0)
        return position.reshape([1] * a.ndim) if keepdims else position

    return find


def _scan(op: str, function: Translation) -> Translation:
    def scan(a: Tracer, axis: int | None = None, dtype: DTypeLike | None = None) -> ArrayLike:
        a = lift(a.reshape(-1) if axis is None else a, _result_dtype(function, a, dtype))
        along = np.array(normalize_axis_index(0 if axis is None else axis, a.ndim))
        return node(op, a, along, dims=a.dims)

    return scan


TRACED[np.sum] = _accumulated("ReduceSum", np.sum)
TRACED[np.prod] = _accumulated("ReduceProd", np.prod)
TRACED[np.max] = TRACED[np.amax] = _extreme("ReduceMax", np.maximum)
TRACED[np.min] = TRACED[np.amin] = _extreme("ReduceMin", np.minimum)
TRACED[np.argmax] = _position("ArgMax")
TRACED[np.argmin] = _position("ArgMin")
TRACED[np.cumsum] = _scan("CumSum", np.cumsum)
TRACED[np.cumprod] = _scan("CumProd", np.cumprod)


def _expect_more_than(least: ArrayLike, count: Integer) -> None:
    is_certain = isinstance(least, int | float) and bounds(dim_of(count))[0] > least
    current().has_statistics |= not is_certain


@traces(np.mean)
def _mean(
    a: Tracer, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> ArrayLike:
    _expect_more_than(0, _count(a, axis))
    return _accumulated("ReduceMean", np.mean)(a, axis, dtype, keepdims=keepdims)


@traces(np.count_nonzero)
def _count_nonzero(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    return np.sum(lift(a, bool), axis, keepdims=keepdims)


@traces(np.any)
def _any(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    return _reduce("ReduceMax", lift(lift(a, bool), np.uint8), axis, keepdims) > 0


@traces(np.all)
def _all(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    return ~_any(~lift(a, bool), axis, keepdims=keepdims)


@traces(np.ptp)
def _ptp(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@traces(np.var)
def _var(
    a: Tracer,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> ArrayLike:
    a = a if a.dtype.kind == "c" and dtype is None else lift(a, _result_dtype(np.var, a, dtype))
    _expect_more_than(ddof, _count(a, axis))
    centred = a - a.mean(axis, keepdims=True)
    centred = abs(centred) if a.dtype.kind == "c" else centred
    if type(ddof) is int and ddof == 0:
        return (centred * centred).mean(axis, keepdims=keepdims)
    freedom = lift(np.maximum(lift(_count(a, axis)) - ddof, 0), centred.dtype)
    return (centred * centred).sum(axis, keepdims=keepdims) / freedom


@traces(np.std)
def _std(
    a: Tracer,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> ArrayLike:
    return np.sqrt(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims))
