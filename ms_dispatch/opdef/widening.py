"""Computing in a wider type than the data's."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ms_dispatch.errors import InputError
from ms_dispatch.graph import Array, Spec, Value
from ms_dispatch.graph.dtypes import number_of
from ms_dispatch.opdef.definition import Builder, Operator
from ms_dispatch.opdef.rules import Shaped

#: A smaller or thinner matrix is quicker to multiply by as float32, and takes little room.
_MIN_NARROW_WEIGHTS, _MIN_NARROW_SIDE = 4096, 16


@functools.cache
def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is a real floating type, of NumPy's or of ml_dtypes'."""
    return "float" in dtype.name


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_worth_keeping_narrow(weights: Spec) -> bool:
    sides = [side for side in weights.shape if isinstance(side, int) and side >= _MIN_NARROW_SIDE]
    return weights.ndim == len(sides) == 2 and sides[0] * sides[1] >= _MIN_NARROW_WEIGHTS


def require_float(x: Shaped) -> None:
    """Refuses an array or Spec of integers, whose result would be rounded to nonsense."""
    if not is_float(x.dtype):
        raise InputError(f"floating-point data is needed, not {x.dtype}")


def widened(x: Array) -> Array:
    """Floats as float64, so that a reference rounds once; other types as they are."""
    return x.astype(np.float64, copy=False) if is_float(x.dtype) else x


def cast(g: Builder, x: Any, dtype: Any) -> Any:
    """The Value `x` as `dtype`, through a Cast if it is not that already."""
    return x if x.spec.dtype == dtype else g.add("Cast", x, to=number_of(dtype))


def at_least_float32(g: Builder, x: Any) -> Any:
    return cast(g, x, np.float32) if is_half(x.spec.dtype) else x


def widen_halves(op: Operator) -> None:
    """Makes 16-bit nodes of an op of one data input and one output use its float32 kernel."""

    @op.expansion
    def through_float32(g: Builder, x: Any, *others: Any, **attributes: Any) -> Value | None:
        if not is_half(x.spec.dtype):
            return None
        y = g.add(op.key, cast(g, x, np.float32), *others, **attributes)
        result: Value = cast(g, y, x.spec.dtype) if is_float(y.spec.dtype) else y
        return result


def widen_half_inputs(op: Operator) -> None:
    """As `widen_halves`, for an op whose other inputs may have the type of its data too."""

    @op.expansion
    def through_float32(g: Builder, x: Any, *others: Any, **attributes: Any) -> Value | None:
        if not is_half(x.spec.dtype):
            return None
        inputs = [value and at_least_float32(g, value) for value in (x, *others)]
        result: Value = cast(g, g.add(op.key, *inputs, **attributes), x.spec.dtype)
        return result
