"""Differences, integrals, windows and histograms, as other NumPy calls."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike, Integer
from ms_dispatch.tracing.library.shaping import along, flat
from ms_dispatch.tracing.sizes import dim_of
from ms_dispatch.tracing.table import TRACED, traces
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, is_weak, lift, require, require_at_least


@traces(np.gradient)
def _gradient(f: Tracer, spacing: ArrayLike = 1.0, /, *, axis: int | None = None) -> ArrayLike:
    if f.dtype.kind != "f" or not is_weak(spacing) or isinstance(axis, tuple | list):
        refuse("gradient is compiled for floats at one even spacing")

    def slopes(at: int) -> ArrayLike:
        require_at_least(f.dims[at], 2)
        part = functools.partial(along, f, at)
        first, last = (part(1, 2) - part(0, 1)) / spacing, (part(-1, None) - part(-2, -1)) / spacing
        return np.concatenate([first, (part(2, None) - part(0, -2)) / (2.0 * spacing), last], at)

    results = tuple(map(slopes, range(f.ndim) if axis is None else [int(axis)]))
    return results[0] if len(results) == 1 else results


@traces(np.trapezoid)
def _trapezoid(y: Tracer, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> ArrayLike:
    if x is not None and lift(x).ndim != y.ndim:
        refuse("trapezoid is compiled for sample points of the samples' rank")
    widths = dx if x is None else np.diff(lift(x), axis=axis)
    return (widths * (along(y, axis, 1, None) + along(y, axis, None, -1)) / 2.0).sum(axis)


@traces(np.unwrap)
def _unwrap(p: Tracer, *, axis: int = -1) -> ArrayLike:
    if p.dtype != np.float64:
        refuse("unwrap is compiled for float64")
    steps = np.diff(p, axis=axis)
    wrapped = (steps + math.pi) % math.tau - math.pi
    wrapped = np.where((wrapped == -math.pi) & (steps > 0), math.pi, wrapped)
    turns = np.where(abs(steps) < math.pi, 0, wrapped - steps).cumsum(axis)
    return np.concatenate([along(p, axis, 0, 1), along(p, axis, 1, None) + turns], axis)


def _cosine_window(weights: tuple[float, ...], M: Integer) -> ArrayLike:
    require_at_least(dim_of(M), 2)
    angles = math.pi * TRACED[np.arange](1 - M, M, 2) / (M - 1)
    return weights[0] + sum(w * np.cos(k * angles) for k, w in enumerate(weights[1:], 1))


TRACED[np.hanning] = functools.partial(_cosine_window, (0.5, 0.5))
TRACED[np.hamming] = functools.partial(_cosine_window, (0.54, 0.46))
TRACED[np.blackman] = functools.partial(_cosine_window, (0.42, 0.5, 0.08))


@traces(np.corrcoef)
def _corrcoef(x: Tracer, y: ArrayLike = None, rowvar: bool = True) -> ArrayLike:
    if y is not None and not rowvar:
        refuse("corrcoef of two arrays is compiled for variables in rows")
    covariance = np.cov(x if y is None else np.vstack([x, lift(y)]), rowvar=rowvar)
    spread = np.sqrt(np.diag(covariance))
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


@traces(np.histogram)
def _histogram(a: Tracer, bins: ArrayLike = 10, range: Any = None) -> tuple[ArrayLike, ArrayLike]:
    if a.dtype.kind not in "iu" and a.dtype != np.float64:
        refuse("histogram is compiled for integers and float64")
    values: ArrayLike = flat(a)
    if views.is_integer(bins):
        low, high = (lift(x, float) for x in range or (values.min(), values.max()))
        require(np.isfinite(high - low))
        edges = TRACED[np.linspace](low, high, bins + 1)
    else:
        edges = lift(bins).as_array()
    count = len(edges) - 1
    require(edges[1:] > edges[:-1])
    # The last bin is closed, and what lies outside goes to one more.
    places = np.minimum(np.searchsorted(edges, values, "right") - 1, count - 1)
    places = np.where((values >= edges[0]) & (values <= edges[-1]), places, count)
    return np.bincount(places, minlength=count + 1)[:count].copy(), edges
