"""The `math` module. Where it would raise, the run fails."""

from __future__ import annotations

import functools
import math

import numpy as np

from ms_dispatch.tracing.aliases import ArrayLike
from ms_dispatch.tracing.scalars import as_python, truncated
from ms_dispatch.tracing.table import TRACED, Translation, traces
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, lift, node, require

#: These give a finite result for every argument that they take and that is finite.
_PARTIAL: dict[Translation, Translation] = {
    math.acos: np.arccos, math.acosh: np.arccosh, math.asin: np.arcsin, math.atanh: np.arctanh,
    math.cos: np.cos, math.cosh: np.cosh, math.exp: np.exp, math.exp2: np.exp2,
    math.expm1: np.expm1, math.fmod: np.fmod, math.log10: np.log10, math.log1p: np.log1p,
    math.log2: np.log2, math.pow: np.power, math.sin: np.sin, math.sinh: np.sinh,
    math.sqrt: np.sqrt, math.tan: np.tan,
}  # fmt: skip
#: These never raise.
_TOTAL: dict[Translation, Translation] = {
    math.asinh: np.arcsinh, math.atan: np.arctan, math.atan2: np.arctan2, math.cbrt: np.cbrt,
    math.copysign: np.copysign, math.degrees: np.degrees, math.fabs: np.fabs,
    math.isfinite: np.isfinite, math.isinf: np.isinf, math.isnan: np.isnan,
    math.radians: np.radians, math.tanh: np.tanh, math.erf: functools.partial(node, "Erf"),
    math.erfc: functools.partial(node, "ms_dispatch::Erfc"),
    math.hypot: lambda *sides: functools.reduce(np.hypot, sides[1:], abs(sides[0])),
}  # fmt: skip


def _real(x: ArrayLike) -> Tracer:
    scalar = lift(x)
    if scalar.ndim or scalar.dtype.kind == "c":
        refuse("a function of `math` is given something other than a real number")
    return lift(scalar, float).copy()


def _apply(function: Translation, may_raise: bool, /, *operands: ArrayLike) -> ArrayLike:
    if len(operands) != getattr(function, "nin", len(operands)):
        raise TypeError("the number of arguments is wrong")
    result = function(*map(_real, operands))
    if may_raise:
        require(np.isfinite(result))
    return as_python(result)


def _whole(rounding: np.ufunc, x: ArrayLike, /) -> ArrayLike:
    is_integer = lift(x).dtype.kind in "iu" and not lift(x).ndim
    return truncated(lift(x) if is_integer else rounding(_real(x)))


TRACED.update({key: functools.partial(_apply, f, True) for key, f in _PARTIAL.items()})
TRACED.update({key: functools.partial(_apply, f, False) for key, f in _TOTAL.items()})
TRACED[math.floor] = functools.partial(_whole, np.floor)
TRACED[math.ceil] = functools.partial(_whole, np.ceil)
TRACED[math.trunc] = functools.partial(_whole, np.trunc)


@traces(math.log)
def _log(x: ArrayLike, base: ArrayLike = None, /) -> ArrayLike:
    natural = _apply(np.log, True, x)
    return natural if base is None else natural / _apply(np.log, True, base)


@traces(math.isclose)
def _isclose(
    a: ArrayLike, b: ArrayLike, *, rel_tol: ArrayLike = 1e-9, abs_tol: ArrayLike = 0.0
) -> ArrayLike:
    a, b, relative, absolute = map(_real, (a, b, rel_tol, abs_tol))
    require((relative >= 0) & (absolute >= 0))
    is_near = abs(a - b) <= np.maximum(relative * np.maximum(abs(a), abs(b)), absolute)
    return as_python((a == b) | is_near & np.isfinite(a) & np.isfinite(b))
