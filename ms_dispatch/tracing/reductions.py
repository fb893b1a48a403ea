"""NumPy's reductions, scans, sorts and products, as ONNX ops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ms_dispatch.errors import ShapeError
from ms_dispatch.tracing.sizes import size_of
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import TRACED, Tracer, lift, node, promoted, traces


def _axes(a: Tracer, axis: Any) -> list[int]:
    is_whole = axis is None or (a.ndim == 0 and axis in (0, -1))
    return list(range(a.ndim) if is_whole else normalize_axis_tuple(axis, a.ndim))


def _count(a: Tracer, axis: Any) -> Any:
    return size_of(math.prod(a.dims[each] for each in _axes(a, axis)))


def _reduce(op: str, a: Tracer, axis: Any, keepdims: bool) -> Any:
    axes = _axes(a, axis)
    return node(op, a, axes, keepdims=int(keepdims)) if axes else a.copy()


def _result_dtype(function: Any, a: Tracer, dtype: Any) -> np.dtype[Any]:
    result: np.dtype[Any] = function(np.ones(1, a.dtype), dtype=dtype).dtype
    return result


def _accumulated(op: str, function: Any) -> Any:
    def reduce(a: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        dtype = _result_dtype(function, a, dtype)
        working = {"float16": np.float32, "bool": np.int64}.get(dtype.name, dtype)
        return lift(_reduce(op, lift(lift(a, dtype), working), axis, keepdims), dtype)

    return reduce


def _extreme(op: str, combine: Any) -> Any:
    def reduce(a: Tracer, axis: Any = None, *, keepdims: bool = False, initial: Any = None) -> Any:
        if initial is None and _count(a, axis) == 0:
            raise ShapeError("an empty array has no maximum or minimum")
        working = np.int32 if a.dtype == bool else a.dtype
        result = lift(_reduce(op, lift(a, working), axis, keepdims), a.dtype)
        return result if initial is None else combine(result, lift(initial, a.dtype))

    return reduce


def _position(op: str) -> Any:
    def find(a: Tracer, axis: int | None = None, *, keepdims: bool = False) -> Any:
        a = lift(a, np.int32 if a.dtype == bool else None)
        if axis is not None:
            return node(op, a, axis=normalize_axis_index(axis, a.ndim), keepdims=int(keepdims))
        position = node(op, a.reshape(-1), axis=0, keepdims=0)
        return position.reshape([1] * a.ndim) if keepdims else position

    return find


def _scan(op: str, function: Any) -> Any:
    def scan(a: Tracer, axis: int | None = None, dtype: Any = None) -> Any:
        a = lift(a.reshape(-1) if axis is None else a, _result_dtype(function, a, dtype))
        return node(op, a, np.array(normalize_axis_index(axis or 0, a.ndim)))

    return scan


TRACED[np.sum] = _accumulated("ReduceSum", np.sum)
TRACED[np.prod] = _accumulated("ReduceProd", np.prod)
TRACED[np.mean] = _accumulated("ReduceMean", np.mean)
TRACED[np.max] = TRACED[np.amax] = _extreme("ReduceMax", np.maximum)
TRACED[np.min] = TRACED[np.amin] = _extreme("ReduceMin", np.minimum)
TRACED[np.argmax] = _position("ArgMax")
TRACED[np.argmin] = _position("ArgMin")
TRACED[np.cumsum] = _scan("CumSum", np.cumsum)
TRACED[np.cumprod] = _scan("CumProd", np.cumprod)


@traces(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(lift(a, bool), axis, keepdims=keepdims)


@traces(np.any)
def _any(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _count_nonzero(a, axis, keepdims=keepdims) > 0


@traces(np.all)
def _all(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _count_nonzero(~lift(a, bool), axis, keepdims=keepdims) == 0


@traces(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@traces(np.var)
def _var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    a = lift(a, _result_dtype(np.var, a, dtype))
    centred = a - a.mean(axis, keepdims=True)
    if ddof == 0:
        return (centred * centred).mean(axis, keepdims=keepdims)
    freedom = np.maximum(lift(_count(a, axis), a.dtype) - ddof, 0)
    return (centred * centred).sum(axis, keepdims=keepdims) / freedom


@traces(np.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Any:
    return np.sqrt(_var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@traces(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = x if x.dtype.kind == "f" else lift(x, np.float64)
    is_vector = len(_axes(x, axis)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if not is_vector or isinstance(ord, str) or ord == 0:
        refuse(f"this norm of order {ord!r} cannot be captured")
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _sorted(a: Any, axis: int | None) -> Any:
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    return node("TopK", a, [a.dims[axis]], axis=axis, largest=0)


@traces(np.sort)
def _sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _sorted(a, axis)[0]


@traces(np.argsort)
def _argsort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _sorted(a, axis)[1]


@traces(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = promoted(lift(a), lift(b))
    if isinstance(axes, (int, np.integer)):
        axes = (range(a.ndim - axes, a.ndim), range(axes))
    inner_a, inner_b = _axes(a, axes[0]), _axes(b, axes[1])
    if [a.dims[axis] for axis in inner_a] != [b.dims[axis] for axis in inner_b]:
        raise ShapeError("the axes to sum over differ in size")
    outer_a = [axis for axis in range(a.ndim) if axis not in inner_a]
    outer_b = [axis for axis in range(b.ndim) if axis not in inner_b]
    left = a.transpose(outer_a + inner_a).reshape(_count(a, outer_a), _count(a, inner_a))
    right = b.transpose(inner_b + outer_b).reshape(_count(b, inner_b), _count(b, outer_b))
    shape = [a.shape[axis] for axis in outer_a] + [b.shape[axis] for axis in outer_b]
    return (left @ right).reshape(shape).copy()


@traces(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@traces(np.inner)
def _inner(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    return a * b if a.ndim == 0 or b.ndim == 0 else _tensordot(a, b, (-1, -1))


@traces(np.outer)
def _outer(a: Any, b: Any) -> Any:
    return lift(a).reshape(-1, 1) * lift(b).reshape(-1)


@traces(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return lift(a).reshape(-1) @ lift(b).reshape(-1)


@traces(np.einsum)
def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        refuse("einsum is captured with a string of subscripts only")
    first, *others = promoted(*map(lift, operands))

    def compute(x: Tracer) -> Any:
        return node("Einsum", x, *others, equation=subscripts)

    return compute(first) if others or _sums(subscripts) else first.viewed(compute)


def _sums(subscripts: str) -> bool:
    """An einsum of one operand that sums over nothing gives a view."""
    given, arrow, kept = subscripts.partition("->")
    letters = list(filter(str.isalpha, given))
    return bool(set(letters) - set(kept)) if arrow else len(set(letters)) < len(letters)
