"""What `x.shape[i]` is while a function is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.dispatch.traits import INTERCEPT
from ms_dispatch.graph import Dim, Expr
from ms_dispatch.graph.dims import simplify


def _method(
    function: Callable[[Any, Any], Any], reflected: bool = False, exact: bool = True
) -> Any:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (int, float, np.number)) or hasattr(other, INTERCEPT):
            return NotImplemented
        operands: tuple[Any, Any]
        if exact and isinstance(other, int):
            operands = (self.dim, dim_of(other))
        else:
            operands = (int(self), int(other) if isinstance(other, Size) else other)
        return size_of(function(*(operands[::-1] if reflected else operands)))

    return method


class Size:
    """An int that stays symbolic in integer arithmetic and in shapes.

    Any other use fixes its value, and the function is traced again for another.
    """

    __slots__ = ("dim",)

    def __init__(self, dim: Expr) -> None:
        self.dim = dim

    __add__, __radd__ = _method(operator.add), _method(operator.add, reflected=True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, reflected=True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, reflected=True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, reflected=True)
    __floordiv__ = _method(operator.floordiv)
    __rfloordiv__ = _method(operator.floordiv, reflected=True)
    __truediv__ = _method(operator.truediv, exact=False)
    __rtruediv__ = _method(operator.truediv, reflected=True, exact=False)
    __pow__ = _method(operator.pow, exact=False)
    __rpow__ = _method(operator.pow, reflected=True, exact=False)
    __divmod__, __rdivmod__ = _method(divmod, exact=False), _method(divmod, True, exact=False)
    __and__ = __rand__ = _method(operator.and_, exact=False)
    __or__ = __ror__ = _method(operator.or_, exact=False)
    __xor__ = __rxor__ = _method(operator.xor, exact=False)
    __lshift__ = _method(operator.lshift, exact=False)
    __rlshift__ = _method(operator.lshift, reflected=True, exact=False)
    __rshift__ = _method(operator.rshift, exact=False)
    __rrshift__ = _method(operator.rshift, reflected=True, exact=False)
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)
    __lt__, __le__ = _method(operator.lt), _method(operator.le)
    __gt__, __ge__ = _method(operator.gt), _method(operator.ge)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` take the branch that it would for the real thing."""
        return int

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"an int has no attribute {name!r}")
        return getattr(int(self), name)

    def __round__(self, digits: int = 0) -> int:
        return round(int(self), digits)

    def __pos__(self) -> Size:
        return self

    def __neg__(self) -> Any:
        return size_of(-self.dim)

    def __abs__(self) -> Any:
        return size_of(abs(self.dim))

    def __bool__(self) -> bool:
        return bool(self.dim)

    def __index__(self) -> int:
        return int(self.dim)

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __repr__(self) -> str:
        return repr(int(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """Beside real arrays a size is a Python int, and so leaves their dtype alone."""
        if any(hasattr(x, INTERCEPT) for x in inputs):
            return NotImplemented
        return getattr(ufunc, method)(
            *(int(x) if isinstance(x, Size) else x for x in inputs), **options
        )


def size_of(dim: Any) -> Any:
    """A dim as the traced function sees it."""
    dim = simplify(dim)
    return Size(dim) if isinstance(dim, Expr) else dim


def dim_of(size: Any) -> Dim:
    if isinstance(size, Size):
        return size.dim
    return size if isinstance(size, Expr) else operator.index(size)


def dims_of(shape: Any) -> list[Dim]:
    """A shape argument, which may be one size or several."""
    is_one = isinstance(shape, (int, np.integer))
    return [dim_of(size) for size in ([shape] if is_one else shape)]
