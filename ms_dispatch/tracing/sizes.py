"""Python ints that only a run can tell: sizes, counters and positions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.graph import Dim, Expr, ceil_div, hint, maximum
from ms_dispatch.graph.dims import simplify
from ms_dispatch.tracing.aliases import Integer, ShapeLike
from ms_dispatch.tracing.table import TRACED, Translated
from ms_dispatch.tracing.trace import current


def _method(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def apply(self: Symbolic, other: object) -> Any:
        operands = (other, self) if reflected else (self, other)
        return TRACED["python"](function, *operands)

    return apply


class Symbolic(Translated):
    """A Python number that is not constant. Its operators follow Python's rules."""

    __slots__ = ()

    __add__, __radd__ = _method(operator.add), _method(operator.add, reflected=True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, reflected=True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, reflected=True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, reflected=True)
    __pow__, __rpow__ = _method(operator.pow), _method(operator.pow, reflected=True)
    __floordiv__ = _method(operator.floordiv)
    __rfloordiv__ = _method(operator.floordiv, reflected=True)
    __truediv__ = _method(operator.truediv)
    __rtruediv__ = _method(operator.truediv, reflected=True)
    __and__ = __rand__ = _method(operator.and_)
    __or__ = __ror__ = _method(operator.or_)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return TRACED["python"](operator.neg, self)

    def __abs__(self) -> Any:
        return TRACED["python"](operator.abs, self)


def _comparison(function: Callable[[Any, Any], Any]) -> Any:
    def compare(self: Size, other: object) -> Any:
        if isinstance(other, Size | Expr | int | np.integer):
            return function(self.dim, dim_of(other))
        return TRACED["python"](function, self, other)

    return compare


class Size(Symbolic):
    """An int, as a polynomial in symbols.

    For translations, a comparison with an int gives the likely answer, which each run then checks.
    """

    __slots__ = ("dim",)

    def __init__(self, dim: Expr) -> None:
        self.dim = dim

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __bool__(self) -> bool:
        return bool(self.dim)

    def __index__(self) -> int:
        return current().pin(self.dim)

    def __repr__(self) -> str:
        return f"<int {self.dim}>"


def size_of(dim: Dim) -> Integer:
    """A dim as the function sees it."""
    dim = simplify(dim)
    return Size(dim) if isinstance(dim, Expr) else dim


def dim_of(size: Integer, low: int | None = None) -> Dim:
    """An integer of any kind as a dim. `low` is a bound that a computed one is known to have."""
    if isinstance(size, Size):
        return simplify(size.dim)
    if hasattr(type(size), "as_dim"):
        dim: Dim = size.as_dim(low)
        return dim
    return size if isinstance(size, Expr) else operator.index(size)


def length_of_range(start: Dim, stop: Dim, step: Dim) -> Dim:
    """`len(range(start, stop, step))`, where the step has the sign of its hint on every run."""
    sign = 1 if hint(step) > 0 else -1
    return maximum(ceil_div((stop - start) * sign, step * sign), 0)


def dims_of(shape: ShapeLike) -> list[Dim]:
    """A shape argument, which may be one size or several."""
    is_many = isinstance(shape, tuple | list | range) or getattr(shape, "ndim", 0) > 0
    return [dim_of(size) for size in (shape if is_many else [shape])]
