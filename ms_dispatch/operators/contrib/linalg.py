"""The com.microsoft ops of linear algebra: inverses and pairwise distances."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.opdef.widening import require_float, widened
from ms_dispatch.operators.contrib._composite import (
    Add,
    Operand,
    cast_to,
    composite,
    described,
    int64s,
    number_like,
)

_METRICS = ("sqeuclidean", "euclidean")


def _inverse_shape(x: Shaped) -> Spec:
    require_float(x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"square matrices are needed, not {describe(x.shape)}")
    return Spec(x.dtype, x.shape)


@operator("com.microsoft::Inverse", shape=_inverse_shape)
def inverse(x: Array) -> Array:
    """The inverse of each matrix. A singular one gives NaNs, and spoils no other."""
    _inverse_shape(x)
    wide = widened(x)
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.linalg.inv(wide).astype(x.dtype)
    y = np.full(x.shape, np.nan, x.dtype)
    for index in np.ndindex(x.shape[:-2]):
        with contextlib.suppress(np.linalg.LinAlgError):
            y[index] = np.linalg.inv(wide[index])
    return y


@composite("com.microsoft::CDist")
def pairwise_distances(add: Add, a: Operand, b: Operand, *, metric: str = "sqeuclidean") -> Any:
    """The distance of each row of `a` from each row of `b`."""
    first, second = described(a), described(b)
    require_float(first)
    if metric not in _METRICS:
        raise InputError(f"the metric {metric!r} is none of {_METRICS}")
    if first.ndim != 2 or second.ndim != 2 or first.shape[1] != second.shape[1]:
        raise ShapeError(f"{describe(first.shape, second.shape)} are not rows of one length")
    # In float64, as the terms of |a|² - 2ab + |b|² cancel for near points.
    a, b = cast_to(add, a, np.float64), cast_to(add, b, np.float64)
    of_b = add("ReduceSumSquare", b, int64s(1), keepdims=0)
    partial = add("Gemm", a, b, of_b, alpha=-2.0, transB=1)
    squares = add("Add", partial, add("ReduceSumSquare", a, int64s(1)))
    squares = add("Max", squares, number_like(squares, 0))
    return cast_to(add, add("Sqrt", squares) if metric == "euclidean" else squares, first.dtype)
