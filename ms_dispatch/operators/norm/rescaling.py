"""Ops that divide their input by a norm of it, and have no learned parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Spec
from ms_dispatch.opdef.definition import Builder, operator
from ms_dispatch.opdef.rules import Shaped, normalize_axes, normalize_axis
from ms_dispatch.opdef.widening import at_least_float32, cast, require_float, widened
from ms_dispatch.operators.norm._normalizing import mean_over


def _same_spec(x: Spec, **_: Any) -> Spec:
    require_float(x)
    return Spec(x.dtype, x.shape)


def _check_order(p: int) -> None:
    if p not in (1, 2):
        raise ShapeError(f"p must be 1 or 2, not {p}")


@operator("LpNormalization", shape=_same_spec)
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    """Divides by the L1 or L2 norm along `axis`. A line of zeros stays zero."""
    _check_order(p)
    require_float(x)
    wide, axis = widened(x), normalize_axis(axis, x.ndim)
    with np.errstate(all="ignore"):
        norm = (np.abs(wide) ** p).sum(axis, keepdims=True) ** (1 / p)
        return np.where(norm == 0, 0, wide / norm).astype(x.dtype)


@lp_normalization.expansion
def _expand_lp_normalization(g: Builder, x: Any, *, axis: int = -1, p: int = 2) -> Any:
    _check_order(p)
    wide = at_least_float32(g, x)
    norm = g.add("ReduceL1" if p == 1 else "ReduceL2", wide, [axis])
    divisor = g.add("Where", g.add("Equal", norm, 0.0), g.constant(np.inf, norm.spec.dtype), norm)
    return cast(g, g.add("Div", wide, divisor), x.spec.dtype)


@operator("MeanVarianceNormalization", shape=_same_spec)
def mean_variance_normalization(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    """Standardises over `axes`. `epsilon` is added to the deviation, not to the variance."""
    require_float(x)
    axes = normalize_axes(axes, x.ndim) or tuple(range(x.ndim))
    with np.errstate(all="ignore"):
        deviation = widened(x) - mean_over(widened(x), axes)
        variance = mean_over(deviation * deviation, axes)
        return np.asarray(deviation / (np.sqrt(variance) + epsilon)).astype(x.dtype)


@mean_variance_normalization.expansion
def _expand_mean_variance_normalization(
    g: Builder, x: Any, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Any:
    wide, listed = at_least_float32(g, x), g.constant(list(axes), np.int64)
    deviation = g.add("Sub", wide, g.add("ReduceMean", wide, listed))
    variance = g.add("ReduceMean", g.add("Mul", deviation, deviation), listed)
    y = g.add("Div", deviation, g.add("Add", g.add("Sqrt", variance), epsilon))
    return cast(g, y, x.spec.dtype)


def _channel_padding(x: Shaped, size: int) -> list[tuple[int, int]]:
    """The zeros around each axis for a window of `size` channels, less what none can reach."""
    if x.ndim < 2 or size < 1:
        raise ShapeError(
            f"a channel axis and a positive size are needed: rank {x.ndim}, size {size}"
        )
    before, after = (int(min(side, x.shape[1])) for side in ((size - 1) // 2, size // 2))
    return [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)]


@operator("LRN", shape=_same_spec)
def lrn(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    """Divides by a power of the mean square of `size` neighbouring channels."""
    require_float(x)
    with np.errstate(all="ignore"):
        padding = _channel_padding(x, size)
        squares, starts = np.pad(widened(x) ** 2, padding), range(sum(padding[1]) + 1)
        total = sum(squares[:, first : first + x.shape[1]] for first in starts)
        return np.asarray(widened(x) / (bias + alpha / size * total) ** beta).astype(x.dtype)


@lrn.expansion
def _expand_lrn(
    g: Builder, x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    before, after = zip(*_channel_padding(x.spec, size), strict=True)
    wide, channels = at_least_float32(g, x), x.spec.shape[1]
    starts = range(before[1] + after[1] + 1)
    squares = g.add("Pad", g.add("Mul", wide, wide), [*before, *after])
    windows = [g.add("Slice", squares, [first], [first + channels], [1]) for first in starts]
    base = g.add("Add", g.add("Mul", g.add("Sum", *windows), alpha / size), bias)
    y = g.add("Mul", wide, g.add("Pow", base, g.constant(-beta, wide.spec.dtype)))
    return cast(g, y, x.spec.dtype)
