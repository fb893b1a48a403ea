"""Linear systems, Cholesky factors and logarithms of determinants."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from ms_dispatch.errors import KernelError, ShapeError
from ms_dispatch.graph import Array, Spec, describe
from ms_dispatch.lowering.context import LoweringContext
from ms_dispatch.lowering.lines import ANY_LAYOUT
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.program import Tensor

#: Beyond this many rows, LAPACK's blocked algorithms make up for the call into NumPy.
_MAX_NATIVE_ROWS = 64


def square_shape(a: Shaped) -> Spec:
    """The shape rule of an op that takes square matrices, and gives as many."""
    if a.dtype.kind not in "fc" or a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        given = f"{a.dtype} of shape {describe(a.shape)}"
        raise ShapeError(f"square matrices of floats are needed, not {given}")
    return Spec(a.dtype, a.shape)


def _is_small(a: Shaped, *others: Any) -> bool:
    return bool(a.ndim >= 2 and a.shape[-1] <= _MAX_NATIVE_ROWS)


def _as_batch(ctx: LoweringContext, x: Tensor) -> Tensor:
    return ctx.reshape(ctx.dense(x), (prod(x.shape[:-2]), *x.shape[-2:]))


def _solve_shape(a: Shaped, b: Shaped) -> Spec:
    square_shape(a)
    if b.dtype != a.dtype or tuple(b.shape[:-1]) != tuple(a.shape[:-1]):
        raise ShapeError(f"the matrices and the right sides, {describe(a.shape, b.shape)}, clash")
    return Spec(a.dtype, b.shape)


@operator("ms_dispatch::Solve", shape=_solve_shape)
def solve(a: Array, b: Array) -> Array:
    """The `x` for which `a @ x` is `b`. It fails where rounding could have made `a` singular."""
    _solve_shape(a, b)
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        raise KernelError("a matrix is singular") from None


@solve.native("float64", when=_is_small, layouts=ANY_LAYOUT)
def lower_solve(ctx: LoweringContext, a: Tensor, b: Tensor) -> Tensor:
    x = ctx.output(0)
    ctx.call("solve_f64", [_as_batch(ctx, a), _as_batch(ctx, b)], [_as_batch(ctx, x)])
    return x


@operator("ms_dispatch::Cholesky", shape=square_shape)
def cholesky(a: Array) -> Array:
    """The lower factor, from the lower triangle. It fails unless `a` is positive definite."""
    square_shape(a)
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        raise KernelError("a matrix is not positive definite") from None


@cholesky.native("float64", when=_is_small, layouts=ANY_LAYOUT)
def lower_cholesky(ctx: LoweringContext, a: Tensor) -> Tensor:
    factor = ctx.output(0)
    ctx.call("cholesky_f64", [_as_batch(ctx, a)], [factor])
    return factor


def _log_det_shape(a: Shaped) -> tuple[Spec, Spec]:
    batch = square_shape(a).shape[:-2]
    return Spec(a.dtype, batch), Spec(np.finfo(a.dtype).dtype, batch)


@operator("ms_dispatch::LogDet", shape=_log_det_shape)
def log_det(a: Array) -> tuple[Array, Array]:
    """The sign of each determinant, and the logarithm of its magnitude."""
    _log_det_shape(a)
    with np.errstate(all="ignore"):
        sign, logarithm = np.linalg.slogdet(a)
    return np.asarray(sign), np.asarray(logarithm)


@log_det.native("float64", when=_is_small, layouts=ANY_LAYOUT)
def lower_log_det(ctx: LoweringContext, a: Tensor) -> tuple[Tensor, ...]:
    results = tuple(ctx.allocate(spec.dtype, spec.shape) for spec in _log_det_shape(a))
    ctx.call("log_det_f64", [_as_batch(ctx, a)], results)
    return results
