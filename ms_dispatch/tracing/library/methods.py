"""The methods and attributes of arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ms_dispatch.tracing import lists, views
from ms_dispatch.tracing.aliases import ArrayLike, Axes, ShapeLike
from ms_dispatch.tracing.library import complex_numbers, ordering, shaping
from ms_dispatch.tracing.scalars import as_python
from ms_dispatch.tracing.table import (
    ATTRIBUTES,
    METHODS,
    TRACED,
    Translation,
    attribute,
    method,
    traces_view,
)
from ms_dispatch.tracing.trace import refuse
from ms_dispatch.tracing.tracer import Tracer, lift
from ms_dispatch.tracing.translation import call_function


def _forwarding(function: Translation) -> Translation:
    def call(a: Tracer, /, *arguments: Any, out: Any = None, **keywords: Any) -> ArrayLike:
        named = keywords if out is None else {**keywords, "out": out}
        return call_function(function, (a, *arguments), named)

    return call


_AS_FUNCTIONS = (
    "all any argmax argmin argpartition argsort clip cumprod cumsum diagonal dot max mean min "
    "nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)
METHODS.update({name: _forwarding(getattr(np, name)) for name in _AS_FUNCTIONS.split()})
ATTRIBUTES["T"] = lambda a: a if a.is_scalar else np.transpose(a)
ATTRIBUTES["mT"] = lambda a: np.swapaxes(a, -1, -2)
ATTRIBUTES["itemsize"] = lambda a: a.dtype.itemsize
ATTRIBUTES["nbytes"] = lambda a: a.size * a.dtype.itemsize


@attribute("real")
@traces_view(np.real)
def _real(val: ArrayLike) -> ArrayLike:
    if not isinstance(val, Tracer):
        refuse("np.real is compiled for arrays")
    return complex_numbers.part(val, 0) if val.dtype.kind == "c" else val


@attribute("imag")
@traces_view(np.imag)
def _imag(val: ArrayLike) -> ArrayLike:
    if not isinstance(val, Tracer) or val.dtype.kind != "c":
        refuse("the imaginary part is compiled for complex arrays")
    return complex_numbers.part(val, 1)


@method("conj", "conjugate")
def _conjugate(a: Tracer) -> ArrayLike:
    return np.conjugate(a) if a.dtype.kind == "c" else a


@method("astype")
@traces_view(np.astype)
def _astype(
    x: Tracer, dtype: DTypeLike | None, *, casting: Any = "unsafe", copy: bool = True
) -> Tracer:
    if not np.can_cast(x.dtype, np.dtype(dtype), casting):
        raise TypeError(f"{x.dtype} cannot be cast to {np.dtype(dtype)}")
    if np.dtype(dtype) == x.dtype and not copy:
        return x
    result = lift(x, np.dtype(dtype)).copy()
    return result if x.is_scalar else result.as_array()


@method("copy")
def _copy(a: Tracer, order: str = "C") -> Tracer:
    return a.duplicate()


@method("reshape")
def _reshape(a: Tracer, *shape: ShapeLike, order: str = "C") -> ArrayLike:
    return TRACED[np.reshape](a, shape[0] if len(shape) == 1 else shape, order)


@method("transpose")
def _transpose(a: Tracer, *axes: Axes) -> ArrayLike:
    is_one = len(axes) == 1 and not views.is_integer(axes[0])
    return np.transpose(a, axes[0] if is_one else axes or None)


@method("flatten")
def _flatten(a: Tracer, order: str = "C") -> Tracer:
    return shaping.flat({"C": a, "F": a.T}[order])


@method("fill")
def _fill(a: Tracer, value: ArrayLike) -> None:
    if lift(value).ndim:
        raise ValueError("an array is filled with a scalar")
    a[...] = value


@method("sort")
def _sort(a: Tracer, axis: int = -1, kind: str | None = None) -> None:
    a.assign(ordering.sort(a, int(axis), kind))


@method("item")
def _item(a: Tracer) -> ArrayLike:
    return as_python(views.reshaped(a, ()))


@method("tolist")
def _tolist(a: Tracer) -> Any:
    if not a.ndim:
        return _item(a)
    return lists.rows_as_list(a)
