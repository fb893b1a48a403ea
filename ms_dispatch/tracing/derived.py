"""NumPy's functions that are traced as other NumPy calls."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph.dims import minimum
from ms_dispatch.tracing.shaping import counting, read_only
from ms_dispatch.tracing.sizes import size_of
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import TRACED, Tracer, is_weak, lift, promoted, traces, write_out

TRACED[np.real] = lambda val: val
TRACED[np.fliplr] = lambda m: m[:, ::-1]
TRACED[np.flipud] = lambda m: m[::-1]
TRACED[np.linalg.matmul] = lambda x1, x2: np.matmul(x1, x2)
TRACED[np.linalg.multi_dot] = lambda arrays: functools.reduce(np.dot, map(lift, arrays))


@traces(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result: Any
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = np.where(condition, choice, result)
    return result


@traces(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    a, b, _ = promoted(a, b, 1.0)
    return (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)


@traces(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    _, content = promoted(dst, src) if is_weak(src) else (dst, lift(src))
    write_out(content, dst, where)


@traces(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = lift(a), lift(weights)
    a, weights = promoted(a if a.dtype.kind == "f" else lift(a, float), weights)
    if weights.dims != a.dims:
        if not isinstance(axis, int) or weights.dims != (a.dims[axis],):
            refuse("average is captured with weights of the array's shape, or of one axis")
        weights = weights[(..., *[None] * (a.ndim - 1 - axis % a.ndim))]
        weights = np.broadcast_to(weights, a.shape)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@traces(np.median)
def _median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if isinstance(axis, (tuple, list)):
        refuse("median is captured along one axis, or of all elements")
    ordered = np.sort(a.reshape(-1) if axis is None else np.moveaxis(a, axis, -1))
    count = ordered.shape[-1]
    middle = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    result = np.where(np.isnan(ordered[..., -1]), math.nan, middle).copy()
    reduced = tuple(range(a.ndim)) if axis is None else axis
    return np.expand_dims(result, reduced) if keepdims else result


def _without_nan(a: Any, filler: float) -> Any:
    return np.where(np.isnan(a), filler, a) if a.dtype.kind == "f" else a


@traces(np.nansum)
def _nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _without_nan(a, 0).sum(axis, keepdims=keepdims)


@traces(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if a.dtype.kind != "f":
        return a.mean(axis, keepdims=keepdims)
    count = np.count_nonzero(a == a, axis, keepdims=keepdims)
    return lift(_nansum(a, axis, keepdims=keepdims) / count, a.dtype)


@traces(np.diagonal)
def _diagonal(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    def read(x: Any) -> Any:
        x = np.moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        places = counting(size_of(minimum(*x.dims[-2:])))
        return x[..., places, places]

    return a.viewed(read, read_only)


@traces(np.trace)
def _trace(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return _diagonal(a, offset, axis1, axis2).sum(-1)


@traces(np.diag)
def _diag(v: Any) -> Any:
    if v.ndim not in (1, 2):
        raise ShapeError("diag takes a vector or a matrix")
    return _diagonal(v) if v.ndim == 2 else np.tril(np.triu(v))


@traces(sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    widths = window_shape if isinstance(window_shape, (tuple, list)) else (window_shape,)
    if len(widths) != len(axes):
        raise ShapeError(f"{len(widths)} window sizes are given for {len(axes)} axes")

    def read(whole: Any) -> Any:
        for along, width in zip(axes, widths, strict=True):
            count = whole.shape[along] - width + 1
            if count < 1:
                raise ShapeError("a window is larger than its axis")
            places = counting(count)[:, None] + counting(width)
            whole = np.moveaxis(np.take(whole, places, along), along + 1, -1)
        return whole

    return x.viewed(read, read_only)


@traces(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    signal, taps = promoted(lift(a), lift(v))
    if (signal.ndim, taps.ndim) != (1, 1) or mode not in ("full", "same", "valid"):
        refuse("convolve is captured for two vectors, in the modes full, same and valid")
    if taps.size > signal.size:
        signal, taps = taps, signal
    width = taps.size
    pads = {"full": width - 1, "same": (width // 2, (width - 1) // 2), "valid": 0}[mode]
    return _windows(np.pad(signal, pads), width) @ taps[::-1]
