"""NumPy's functions that are compiled as other NumPy calls."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph.dims import minimum
from ms_dispatch.graph.traced import SLIDE
from ms_dispatch.tracing.aliases import ArrayLike, Axes, ShapeLike
from ms_dispatch.tracing.library.making import counting
from ms_dispatch.tracing.scalars import as_python
from ms_dispatch.tracing.sizes import dim_of
from ms_dispatch.tracing.strides import Strides
from ms_dispatch.tracing.table import TRACED, Translation, traces, traces_view
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    is_weak,
    lift,
    promoted,
    require,
    require_at_least,
    typed_node,
    write_out,
)
from ms_dispatch.tracing.views import read_only


@traces(np.select)
def _select(condlist: ArrayLike, choicelist: ArrayLike, default: ArrayLike = 0) -> ArrayLike:
    result: ArrayLike
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        if lift(condition).dtype != bool:
            raise TypeError("the conditions must be boolean")
        result = np.where(lift(condition), choice, result)
    return result


@traces(np.isclose)
def _isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8
) -> ArrayLike:
    a, b, _ = promoted(a, b, 1.0)
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@traces(np.copyto)
def _copyto(dst: ArrayLike, src: ArrayLike, *, where: ArrayLike = True) -> None:
    _, content = promoted(dst, src) if is_weak(src) else (dst, lift(src))
    write_out(content, dst, where)


@traces(np.average)
def _average(
    a: Tracer, axis: Axes = None, weights: ArrayLike = None, *, keepdims: bool = False
) -> ArrayLike:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = lift(a), lift(weights)
    a, weights = promoted(a if a.dtype.kind == "f" else lift(a, float), weights)
    if weights.dims != a.dims:
        if not isinstance(axis, int) or weights.dims != (a.dims[axis],):
            refuse("average is compiled with weights of the array's shape, or of one axis")
        weights = weights[(..., *[None] * (a.ndim - 1 - axis % a.ndim))]
        weights = np.broadcast_to(weights, a.shape)
    total = weights.sum(axis, keepdims=keepdims)
    require(total != 0)
    return (a * weights).sum(axis, keepdims=keepdims) / total


def _without_nan(a: ArrayLike, filler: float) -> ArrayLike:
    return np.where(np.isnan(a), filler, a) if a.dtype.kind == "f" else a


@traces(np.nansum)
def _nansum(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    return _without_nan(a, 0).sum(axis, keepdims=keepdims)


@traces(np.nanmean)
def _nanmean(a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> ArrayLike:
    if a.dtype.kind != "f":
        return a.mean(axis, keepdims=keepdims)
    current().has_statistics = True
    count = np.count_nonzero(a == a, axis, keepdims=keepdims)
    return lift(_nansum(a, axis, keepdims=keepdims) / count, a.dtype)


@traces_view(np.diagonal)
def _diagonal(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    offset = int(offset)

    def read(x: ArrayLike) -> ArrayLike:
        x = np.moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        places = counting(minimum(*x.dims[-2:]))
        return x[..., places, places]

    view = a.viewed(read, read_only, (np.diagonal, offset, axis1, axis2))
    if (steps := a.strides.steps) is not None:
        first, second = normalize_axis_tuple((axis1, axis2), a.ndim)
        others = (step for at, step in enumerate(steps) if at not in (first, second))
        view.strides = Strides((*others, steps[first] + steps[second]))
    return view


@traces(np.trace)
def _trace(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> ArrayLike:
    return _diagonal(a, offset, axis1, axis2).sum(-1)


@traces_view(np.diag)
def _diag(v: Tracer) -> ArrayLike:
    if v.ndim not in (1, 2):
        raise ShapeError("diag takes a vector or a matrix")
    return _diagonal(v) if v.ndim == 2 else np.tril(np.triu(v))


@traces_view(sliding_window_view)
def _windows(x: Tracer, window_shape: ShapeLike, axis: Axes = None) -> ArrayLike:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    widths = window_shape if isinstance(window_shape, tuple | list) else (window_shape,)
    if len(widths) != len(axes):
        raise ShapeError(f"{len(widths)} window sizes are given for {len(axes)} axes")

    def read(whole: ArrayLike) -> ArrayLike:
        for along, width in zip(axes, widths, strict=True):
            length = dim_of(width)
            count = whole.dims[along] - length + 1
            require_at_least(count, 1)
            require_at_least(length, 0)
            dims = (*whole.dims[:along], count, length, *whole.dims[along + 1 :])
            inputs = [whole, Tracer(current().integers([length]))]
            windows: ArrayLike = typed_node(SLIDE, inputs, whole.dtype, dims, axis=along)
            whole = np.moveaxis(windows, along + 1, -1)
        return whole

    view = x.viewed(read, read_only, (sliding_window_view, tuple(widths), tuple(axes)))
    view.strides = x.strides.picked([*range(x.ndim), *axes], is_packed=False)
    return view


@traces(np.allclose)
def _allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8
) -> ArrayLike:
    return as_python(_isclose(a, b, rtol, atol).all())


@traces(np.array_equal)
def _array_equal(a1: Tracer, a2: Tracer) -> ArrayLike:
    if a1.ndim != a2.ndim or a1.dims != a2.dims:
        return False
    return as_python((a1 == a2).all())


def _nan_extreme(
    reduce: Translation, filler: float, a: Tracer, axis: Axes = None, *, keepdims: bool = False
) -> ArrayLike:
    require((a == a).any(axis))
    return reduce(_without_nan(a, filler), axis, keepdims=keepdims)


TRACED[np.nanmax] = functools.partial(_nan_extreme, np.max, -math.inf)
TRACED[np.nanmin] = functools.partial(_nan_extreme, np.min, math.inf)
TRACED[np.nanargmax] = functools.partial(_nan_extreme, np.argmax, -math.inf)
TRACED[np.nanargmin] = functools.partial(_nan_extreme, np.argmin, math.inf)


@traces(np.polyval)
def _polyval(p: Tracer, x: Tracer) -> ArrayLike:
    y = np.zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


@traces(np.sinc)
def _sinc(x: Tracer) -> ArrayLike:
    if x.dtype.kind != "f":
        refuse("sinc is compiled for floats")
    angle = math.pi * np.where(x == 0, np.finfo(x.dtype).eps, x)
    return np.sin(angle) / angle


@traces(np.cov)
def _cov(m: Tracer, *, rowvar: bool = True, ddof: int = 1) -> ArrayLike:
    if m.ndim != 2 or m.dtype.kind == "c":
        refuse("cov is compiled for a real matrix")
    rows = lift(m if rowvar else m.T, float)
    require_at_least(rows.dims[0], 2)
    require_at_least(rows.dims[1], max(2, int(ddof) + 1))
    centred = rows - rows.mean(1, keepdims=True)
    return centred @ centred.T / (rows.shape[1] - int(ddof))
