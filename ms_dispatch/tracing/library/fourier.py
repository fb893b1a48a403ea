"""np.fft."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike, Axes, Integer, ShapeLike
from ms_dispatch.tracing.library.complex_numbers import from_pairs, pairs_of
from ms_dispatch.tracing.sizes import dim_of, size_of
from ms_dispatch.tracing.table import TRACED, traces
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, lift, require_at_least, typed_node


def _transform(
    inverse: int,
    onesided: int,
    a: Tracer,
    n: Integer = None,
    axis: int = -1,
    norm: str | None = None,
) -> Tracer:
    if norm not in (None, "backward", "ortho", "forward") or a.dtype == np.float16:
        refuse("this Fourier transform is not compiled")
    is_half = inverse and onesided
    if onesided and not inverse and a.dtype.kind == "c":
        raise TypeError("rfft takes real numbers")
    a, axis = lift(a, float if a.dtype.kind in "biu" else None), normalize_axis_index(axis, a.ndim)
    a = lift(a, np.result_type(a.dtype, np.complex64)) if is_half else a
    own = 2 * (a.dims[axis] - 1) if is_half else a.dims[axis]
    length = own if n is None else dim_of(n)
    require_at_least(length, 1)
    pairs = pairs_of(a) if a.dtype.kind == "c" else views.reshaped(a, (*a.dims, 1))
    dims = [*a.dims, 1 if is_half else 2]
    dims[axis] = length // 2 + 1 if onesided and not inverse else length
    inputs = [pairs, lift(size_of(length)), lift(axis)]
    result = typed_node("DFT", inputs, pairs.dtype, dims, inverse=inverse, onesided=onesided)
    if norm in ("ortho", "forward"):
        scale: ArrayLike = lift(size_of(length), pairs.dtype)
        scale = np.sqrt(scale) if norm == "ortho" else scale
        result = result * scale if inverse else result / scale
    return views.reshaped(result, dims[:-1]) if is_half else from_pairs(result)


def _transform_axes(
    inverse: int, default: Any, a: Tracer, *, axes: Axes = ..., norm: str | None = None
) -> Tracer:
    axes = default if axes is ... else axes
    for axis in reversed(range(a.ndim) if axes is None else axes):
        a = _transform(inverse, 0, a, None, axis, norm)
    return a


TRACED[np.fft.fft] = functools.partial(_transform, 0, 0)
TRACED[np.fft.ifft] = functools.partial(_transform, 1, 0)
TRACED[np.fft.rfft] = functools.partial(_transform, 0, 1)
TRACED[np.fft.irfft] = functools.partial(_transform, 1, 1)
TRACED[np.fft.fft2] = functools.partial(_transform_axes, 0, (-2, -1))
TRACED[np.fft.ifft2] = functools.partial(_transform_axes, 1, (-2, -1))
TRACED[np.fft.fftn] = functools.partial(_transform_axes, 0, None)
TRACED[np.fft.ifftn] = functools.partial(_transform_axes, 1, None)


@traces(np.fft.rfft2)
def _rfft2(a: Tracer, *, norm: str | None = None) -> Tracer:
    return _transform(0, 0, _transform(0, 1, a, None, -1, norm), None, -2, norm)


@traces(np.fft.irfft2)
def _irfft2(a: Tracer, s: ShapeLike = None, *, norm: str | None = None) -> Tracer:
    rows, columns = (None, None) if s is None else s
    return _transform(1, 1, _transform(1, 0, a, rows, -2, norm), columns, -1, norm)


def _shift(sign: int, x: Tracer, axes: Axes = None) -> ArrayLike:
    shifted: ArrayLike = x
    for axis in range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim):
        shifted = np.roll(shifted, sign * (x.shape[axis] // 2), axis)
    return shifted


TRACED[np.fft.fftshift] = functools.partial(_shift, 1)
TRACED[np.fft.ifftshift] = functools.partial(_shift, -1)


@traces(np.fft.fftfreq)
def _fftfreq(n: Integer, d: ArrayLike = 1.0) -> ArrayLike:
    require_at_least(dim_of(n), 1)
    counts = TRACED[np.arange](n)
    return np.where(counts < (n + 1) // 2, counts, counts - n) * (1.0 / (n * d))


@traces(np.fft.rfftfreq)
def _rfftfreq(n: Integer, d: ArrayLike = 1.0) -> ArrayLike:
    return TRACED[np.arange](n // 2 + 1) * (1.0 / (n * d))
