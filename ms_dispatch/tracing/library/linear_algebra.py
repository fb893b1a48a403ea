"""Products of arrays, and np.linalg."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ms_dispatch.errors import ShapeError
from ms_dispatch.graph import Dim, Spec, hint, minimum, same
from ms_dispatch.tracing import views
from ms_dispatch.tracing.aliases import ArrayLike, Axes
from ms_dispatch.tracing.inference import broadcast_dims, require_equal
from ms_dispatch.tracing.library.making import eye
from ms_dispatch.tracing.library.reductions import axes_of
from ms_dispatch.tracing.table import TRACED, Translation, traces, traces_view
from ms_dispatch.tracing.trace import current, refuse
from ms_dispatch.tracing.tracer import (
    Tracer,
    broadcast,
    lift,
    node,
    promoted,
    require_at_least,
    typed_node,
)

TRACED[np.linalg.matmul] = lambda x1, x2, /: lift(x1) @ lift(x2)


@traces(np.linalg.multi_dot)
def _multi_dot(arrays: Iterable[ArrayLike]) -> ArrayLike:
    """The cheapest product of two neighbours goes first."""
    factors = [lift(x) for x in arrays]

    def cost(at: int) -> int:
        return math.prod(map(hint, (*factors[at].dims, *factors[at + 1].dims[1:])))

    while len(factors) > 1:
        at = min(range(len(factors) - 1), key=cost)
        factors[at : at + 2] = [lift(np.dot(factors[at], factors[at + 1]))]
    return factors[0]


@traces(np.tensordot)
def _tensordot(a: Tracer, b: Tracer, axes: Axes = 2) -> Tracer:
    if views.is_integer(axes):
        axes = (range(a.ndim - int(axes), a.ndim), range(axes))
    inner_a, inner_b = map(normalize_axis_tuple, axes, (a.ndim, b.ndim))
    pairs = zip(inner_a, inner_b, strict=True)
    depth = math.prod(require_equal(a.dims[left], b.dims[right]) for left, right in pairs)
    outer_a = [axis for axis in range(a.ndim) if axis not in inner_a]
    outer_b = [axis for axis in range(b.ndim) if axis not in inner_b]
    rows, columns = [a.dims[axis] for axis in outer_a], [b.dims[axis] for axis in outer_b]
    left = views.reshaped(views.transposed(a, [*outer_a, *inner_a]), (math.prod(rows), depth))
    right = views.reshaped(views.transposed(b, [*inner_b, *outer_b]), (depth, math.prod(columns)))
    return views.reshaped(left @ right, rows + columns).as_array()


@traces(np.dot)
def _dot(a: Tracer, b: Tracer) -> ArrayLike:
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@traces(np.inner)
def _inner(a: Tracer, b: Tracer) -> ArrayLike:
    return a * b if a.ndim == 0 or b.ndim == 0 else _tensordot(a, b, (-1, -1)).copy()


@traces(np.outer)
def _outer(a: Tracer, b: Tracer) -> ArrayLike:
    return views.reshaped(a, (a.size, 1)) * views.reshaped(b, b.size)


@traces(np.vdot)
def _vdot(a: Tracer, b: Tracer) -> ArrayLike:
    return views.reshaped(a.conj(), a.size) @ views.reshaped(b, b.size)


@traces(np.kron)
def _kron(a: Tracer, b: Tracer) -> Tracer:
    if a.ndim != b.ndim:
        refuse("kron is compiled for arrays of one rank")
    left = views.reshaped(a, [each for dim in a.dims for each in (dim, 1)])
    right = views.reshaped(b, [each for dim in b.dims for each in (1, dim)])
    return views.reshaped(left * right, [m * n for m, n in zip(a.dims, b.dims, strict=True)])


@traces(np.cross, np.linalg.cross)
def _cross(a: Tracer, b: Tracer) -> ArrayLike:
    if not (same(a.dims[-1], 3) and same(b.dims[-1], 3)):
        refuse("cross is compiled for vectors of three elements")
    turns = ((1, 2), (2, 0), (0, 1))
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in turns], -1)


@traces_view(np.einsum)
def _einsum(subscripts: object, *operands: ArrayLike, optimize: object = False) -> ArrayLike:
    if not isinstance(subscripts, str):
        refuse("einsum is compiled with a string of subscripts only")
    first, *others = promoted(*map(lift, operands))

    def compute(x: Tracer) -> ArrayLike:
        return node("Einsum", x, *others, equation=subscripts)

    if not others and not _sums(subscripts):
        return first.viewed(compute, None, (functools.partial(np.einsum, subscripts),))
    return compute(first)


def _sums(subscripts: str) -> bool:
    """An einsum of one operand that sums over nothing gives a view."""
    given, arrow, kept = subscripts.partition("->")
    letters = list(filter(str.isalpha, given))
    return bool(set(letters) - set(kept)) if arrow else len(set(letters)) < len(letters)


@traces(np.linalg.norm)
def _norm(x: Tracer, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> ArrayLike:
    x = abs(x) if x.dtype.kind == "c" else lift(x, None if x.dtype.kind == "f" else float)
    count = len(axes_of(x, axis))
    is_default = ord is None and (axis is None or count <= 2)
    if is_default or (count, ord) in ((1, 2), (2, "fro")):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if count != 1 or isinstance(ord, str) or ord == 0:
        refuse(f"this norm of order {ord!r} is not compiled")
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _doubled(*arrays: Tracer) -> tuple[np.dtype[Any], list[Tracer]]:
    """The dtype of NumPy's result, and the arrays in double precision, in which it computes."""
    if any(x.dtype == np.float16 for x in arrays):
        raise TypeError("linalg does not take float16")
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in arrays))
    return dtype, [lift(x, np.result_type(dtype, float)) for x in arrays]


def _matrices(a: Tracer) -> tuple[tuple[Dim, ...], Dim, Dim]:
    if a.ndim < 2:
        raise ShapeError("matrices are needed")
    return a.dims[:-2], a.dims[-2], a.dims[-1]


def _order(a: Tracer) -> Dim:
    return require_equal(*_matrices(a)[1:])


def _factors(
    op: str, inputs: list[Tracer], specs: list[Spec], **attributes: object
) -> list[Tracer]:
    """A node that runs even if nothing reads it, as it may fail. It works in double precision."""
    trace = current()
    wider = {"f": np.float64, "c": np.complex128}
    doubled = [Spec(wider.get(spec.dtype.kind, spec.dtype), spec.shape) for spec in specs]
    added = trace.append(f"ms_dispatch::{op}", [x.value for x in inputs], doubled, attributes)
    trace.checks.add(added)
    pairs = zip(added.writes(), specs, strict=True)
    return [lift(Tracer(value), spec.dtype) for value, spec in pairs]


@traces(np.linalg.solve)
def _solve(a: Tracer, b: Tracer) -> Tracer:
    dtype, (a, b) = _doubled(a, b)
    sides = views.reshaped(b, (*b.dims, 1)) if b.ndim == 1 else b
    order = require_equal(_order(a), _matrices(sides)[1])
    batch = broadcast_dims(a.dims[:-2], sides.dims[:-2])
    inputs = [broadcast(x, (*batch, *x.dims[-2:])) for x in (a, sides)]
    (x,) = _factors("Solve", inputs, [Spec(dtype, (*batch, order, sides.dims[-1]))])
    return views.reshaped(x, x.dims[:-1]) if b.ndim == 1 else x


@traces(np.linalg.inv)
def _inv(a: Tracer) -> Tracer:
    return _solve(a, eye(_order(a), dtype=a.dtype))


@traces(np.linalg.cholesky)
def _cholesky(a: Tracer, /) -> Tracer:
    dtype, (a,) = _doubled(a)
    _order(a)
    return _factors("Cholesky", [a], [Spec(dtype, a.dims)])[0]


def _log_det(a: Tracer) -> list[Tracer]:
    _order(a)
    return _factors("LogDet", [a], [Spec(a.dtype, a.dims[:-2]), Spec(float, a.dims[:-2])])


def _named(function: Translation, items: list[Tracer]) -> Any:
    """The items in the kind of named tuple that the function gives."""
    return type(function(np.eye(1)))(*items)


@traces(np.linalg.slogdet)
def _slogdet(a: Tracer) -> Any:
    dtype, (a,) = _doubled(a)
    sign, logarithm = _log_det(a)
    return _named(np.linalg.slogdet, [lift(sign, dtype), lift(logarithm, np.finfo(dtype).dtype)])


@traces(np.linalg.det)
def _det(a: Tracer) -> Tracer:
    """NumPy goes by way of the logarithm too."""
    dtype, (a,) = _doubled(a)
    sign, logarithm = _log_det(a)
    return lift(sign * np.exp(logarithm), dtype)


@traces(np.linalg.eigh)
def _eigh(a: Tracer, UPLO: str = "L") -> Any:
    dtype, (a,) = _doubled(a)
    specs = [Spec(np.finfo(dtype).dtype, (*a.dims[:-2], _order(a))), Spec(dtype, a.dims)]
    return _named(np.linalg.eigh, _factors("Eigh", [a], specs, upper={"L": 0, "U": 1}[UPLO]))


TRACED[np.linalg.eigvalsh] = lambda a, UPLO="L": _eigh(lift(a), UPLO)[0]


@traces(np.linalg.svd)
def _svd(a: Tracer, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    dtype, (a,) = _doubled(a)
    batch, rows, columns = _matrices(a)
    rank = minimum(rows, columns)
    values = Spec(np.finfo(dtype).dtype, (*batch, rank))
    if not compute_uv:
        return _factors("SingularValues", [a], [values])[0]
    left = Spec(dtype, (*batch, rows, rows if full_matrices else rank))
    right = Spec(dtype, (*batch, columns if full_matrices else rank, columns))
    factors = _factors("Svd", [a], [left, values, right], full=int(full_matrices))
    return _named(np.linalg.svd, factors)


@traces(np.linalg.qr)
def _qr(a: Tracer, mode: str = "reduced") -> Any:
    dtype, (a,) = _doubled(a)
    batch, rows, columns = _matrices(a)
    full = {"reduced": 0, "r": 0, "complete": 1}[mode]
    inner = rows if full else minimum(rows, columns)
    specs = [Spec(dtype, (*batch, rows, inner)), Spec(dtype, (*batch, inner, columns))]
    factors = _factors("Qr", [a], specs, full=full)
    return factors[1] if mode == "r" else _named(np.linalg.qr, factors)


@traces(np.linalg.lstsq)
def _lstsq(a: Tracer, b: Tracer, rcond: ArrayLike = None) -> tuple[ArrayLike, ...]:
    if np.result_type(a.dtype, b.dtype) != np.float64 or a.ndim != 2 or b.ndim not in (1, 2):
        refuse("lstsq is compiled for a matrix of float64")
    sides = views.reshaped(b, (*b.dims, 1)) if b.ndim == 1 else b
    rows, columns, count = require_equal(a.dims[0], b.dims[0]), a.dims[1], sides.dims[1]
    specs = [Spec(float, (columns, count)), Spec(float, (count,)), Spec(np.int32, ())]
    specs.append(Spec(float, (minimum(rows, columns),)))
    inputs, cutoff = [lift(a, float), lift(sides, float)], rcond and float(rcond)
    x, residuals, rank, values = _factors("LeastSquares", inputs, specs, cutoff=cutoff)
    has_residuals = (rank == lift(columns)) & (lift(rows) > lift(columns))
    residuals = residuals[broadcast(has_residuals, [count])]
    return views.reshaped(x, [columns]) if b.ndim == 1 else x, residuals, rank, values


@traces(np.linalg.pinv)
def _pinv(a: Tracer, rcond: float = 1e-15) -> ArrayLike:
    u, s, vt = _svd(a.conj(), full_matrices=False)
    inverted = np.where(s > lift(rcond) * s.max(-1, keepdims=True), 1 / s, 0)
    return vt.mT @ (inverted[..., None] * u.mT)


@traces(np.linalg.matrix_power)
def _matrix_power(a: Tracer, n: int) -> ArrayLike:
    _order(a)
    if not 2 <= (count := int(n)) <= 8:
        refuse("matrix_power is compiled for the powers from 2 to 8")
    return functools.reduce(np.matmul, [a] * count)


def _correlated(signal: Tracer, taps: Tracer, mode: str) -> Tracer:
    length, count = signal.dims[0], taps.dims[0]
    require_at_least(count, 1)
    require_at_least(length, count)
    size = {"valid": length - count + 1, "same": length, "full": length + count - 1}[mode]
    return typed_node("ms_dispatch::Correlate", [signal, taps], signal.dtype, [size], mode=mode)


def _vectors(a: Tracer, v: Tracer) -> list[Tracer]:
    if (a.ndim, v.ndim) != (1, 1):
        refuse("a convolution is compiled for two vectors")
    return promoted(a, v)


@traces(np.convolve)
def _convolve(a: Tracer, v: Tracer, mode: str = "full") -> Tracer:
    signal, taps = _vectors(a, v)
    if taps.size > signal.size:
        signal, taps = taps, signal
    return _correlated(signal, taps[::-1], mode)


@traces(np.correlate)
def _correlate(a: Tracer, v: Tracer, mode: str = "valid") -> Tracer:
    signal, taps = _vectors(a, v.conj())
    if taps.size > signal.size:
        return lift(_correlated(taps, signal, mode)[::-1])
    return _correlated(signal, taps, mode)
