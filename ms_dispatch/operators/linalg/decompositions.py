"""Decompositions whose signs and order are LAPACK's own choice, and which NumPy therefore does."""

from __future__ import annotations

import numpy as np

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Array, Dim, Shape, Spec, describe, minimum
from ms_dispatch.opdef.definition import operator
from ms_dispatch.opdef.rules import Shaped
from ms_dispatch.operators.linalg.linear_systems import square_shape


def _matrices(a: Shaped) -> tuple[Shape, Dim, Dim]:
    """The batch, the rows and the columns."""
    if a.dtype.kind not in "fc" or a.ndim < 2:
        given = f"{a.dtype} of shape {describe(a.shape)}"
        raise ShapeError(f"matrices of floats are needed, not {given}")
    return tuple(a.shape[:-2]), a.shape[-2], a.shape[-1]


def _real_spec(like: Shaped, shape: Shape) -> Spec:
    return Spec(np.finfo(like.dtype).dtype, shape)


def _eigh_shape(a: Shaped, *, upper: int = 0) -> tuple[Spec, Spec]:
    return _real_spec(a, square_shape(a).shape[:-1]), Spec(a.dtype, a.shape)


@operator("ms_dispatch::Eigh", shape=_eigh_shape)
def eigh(a: Array, *, upper: int = 0) -> tuple[Array, ...]:
    """The rising eigenvalues of Hermitian matrices, and their eigenvectors as columns."""
    return tuple(np.linalg.eigh(a, "U" if upper else "L"))


def _svd_shape(a: Shaped, *, full: int = 0) -> tuple[Spec, Spec, Spec]:
    batch, rows, columns = _matrices(a)
    rank = minimum(rows, columns)
    return (
        Spec(a.dtype, (*batch, rows, rows if full else rank)),
        _real_spec(a, (*batch, rank)),
        Spec(a.dtype, (*batch, columns if full else rank, columns)),
    )


@operator("ms_dispatch::Svd", shape=_svd_shape)
def svd(a: Array, *, full: int = 0) -> tuple[Array, ...]:
    """The left singular vectors, the falling singular values, and the right vectors as rows."""
    return tuple(np.linalg.svd(a, bool(full)))


def _singular_values_shape(a: Shaped) -> Spec:
    return _svd_shape(a)[1]


@operator("ms_dispatch::SingularValues", shape=_singular_values_shape)
def singular_values(a: Array) -> Array:
    """The falling singular values alone."""
    return np.linalg.svdvals(a)


def _qr_shape(a: Shaped, *, full: int = 0) -> tuple[Spec, Spec]:
    batch, rows, columns = _matrices(a)
    inner = rows if full else minimum(rows, columns)
    return Spec(a.dtype, (*batch, rows, inner)), Spec(a.dtype, (*batch, inner, columns))


@operator("ms_dispatch::Qr", shape=_qr_shape)
def qr(a: Array, *, full: int = 0) -> tuple[Array, ...]:
    """An orthonormal factor and an upper triangular one."""
    return tuple(np.linalg.qr(a, "complete" if full else "reduced"))


def _least_squares_shape(a: Shaped, b: Shaped, *, cutoff: float | None = None) -> tuple[Spec, ...]:
    batch, rows, columns = _matrices(a)
    if batch or b.ndim != 2 or b.shape[0] != rows:
        raise ShapeError(f"the matrix and the right sides, {describe(a.shape, b.shape)}, clash")
    solution, residuals = Spec(a.dtype, (columns, b.shape[1])), _real_spec(a, (b.shape[1],))
    return solution, residuals, Spec(np.int32, ()), _singular_values_shape(a)


@operator("ms_dispatch::LeastSquares", shape=_least_squares_shape)
def least_squares(a: Array, b: Array, *, cutoff: float | None = None) -> tuple[Array, ...]:
    """As `np.linalg.lstsq`, but with zeros where that gives no residuals."""
    solution, residuals, rank, values = np.linalg.lstsq(a, b, cutoff)
    residuals = residuals if residuals.size else np.zeros(b.shape[1], values.dtype)
    return solution, residuals, np.asarray(rank, np.int32), values
