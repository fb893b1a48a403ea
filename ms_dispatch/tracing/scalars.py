"""Python's own arithmetic on ints, floats and bools, where not all of them are constant.

Whatever would raise, or would need an int of more than 63 bits, makes the run fail.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ms_dispatch.graph import Dim, Expr, Value, maximum
from ms_dispatch.graph.assumptions import Relation
from ms_dispatch.graph.dims import bounds
from ms_dispatch.tracing.aliases import StandIn
from ms_dispatch.tracing.sizes import dim_of, size_of
from ms_dispatch.tracing.table import traces
from ms_dispatch.tracing.trace import INT64, current, refuse
from ms_dispatch.tracing.tracer import Number, Tracer, is_weak, lift, node, python_type, require

#: The sum of two ints up to this size still fits an int64.
MAX_INTEGER = 2**62 - 1
#: A float64 holds every integer up to this one.
MAX_EXACT = 2**53
_MAX_UNROLLED_POWER = 8

Operator = Callable[..., Any]
UFUNCS: dict[Operator, np.ufunc] = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply,
    operator.truediv: np.divide, operator.floordiv: np.floor_divide, operator.mod: np.remainder,
    operator.pow: np.power, operator.matmul: np.matmul, operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor, operator.lshift: np.left_shift,
    operator.rshift: np.right_shift, operator.eq: np.equal, operator.ne: np.not_equal,
    operator.lt: np.less, operator.le: np.less_equal, operator.gt: np.greater,
    operator.ge: np.greater_equal, operator.neg: np.negative, operator.pos: np.positive,
    operator.abs: np.absolute, operator.invert: np.invert,
}  # fmt: skip
#: Each as a difference of its operands, and what must hold of that.
_COMPARISONS: dict[Operator, tuple[Callable[[Dim, Dim], Dim], Relation]] = {
    operator.eq: (lambda a, b: a - b, Relation.ZERO),
    operator.ne: (lambda a, b: a - b, Relation.NOT_ZERO),
    operator.ge: (lambda a, b: a - b, Relation.NOT_NEGATIVE),
    operator.gt: (lambda a, b: a - b - 1, Relation.NOT_NEGATIVE),
    operator.le: (lambda a, b: b - a, Relation.NOT_NEGATIVE),
    operator.lt: (lambda a, b: b - a - 1, Relation.NOT_NEGATIVE),
}
_BITWISE = (operator.and_, operator.or_, operator.xor)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


@traces("python")
def arithmetic(function: Operator, *operands: StandIn) -> StandIn:
    """One of the `operator` module's functions, on numbers of Python's or of NumPy's."""
    operands = tuple(size_of(x) if isinstance(x, Expr) else x for x in operands)
    if not all(map(is_weak, operands)):
        return UFUNCS[function](*(x if is_weak(x) else lift(x) for x in operands))
    types = {python_type(x) for x in operands}
    if types == {bool} and function in _BITWISE:
        return as_python(UFUNCS[function](*map(lift, operands)))
    if types <= {bool, int} and function is not operator.truediv:
        return _on_integers(function, *map(dim_of, operands))
    return _on_floats(function, operands, complex if complex in types else float)


def as_python(scalar: Tracer) -> StandIn:
    """What `.item()` gives."""
    known = scalar.known()
    if known is not None:
        return known.item()
    if scalar.dtype.kind not in "iu":
        return Number(scalar)
    return size_of(within_limits(scalar.as_dim()))


def as_bool(flag: Value | bool) -> StandIn:
    return flag if isinstance(flag, bool) else as_python(Tracer(flag))


def within_limits(dim: Dim, low: int = -MAX_INTEGER, high: int = MAX_INTEGER) -> Dim:
    """Requires that of a dim that fits an int64."""
    least, most = bounds(dim)
    if least < low:
        require(lift(dim, INT64) >= low)
    if most > high:
        require(lift(dim, INT64) <= high)
    return dim


def truncated(scalar: Tracer) -> StandIn:
    """What `int()` gives."""
    if scalar.dtype.kind == "c":
        raise TypeError("a complex number has no int")
    if scalar.dtype.kind != "f":
        return as_python(scalar if scalar.dtype.kind != "b" else lift(scalar, np.uint8))
    require(abs(lift(scalar, float)) < float(MAX_INTEGER // 2))
    return size_of(current().dim_in(lift(scalar, INT64).value, -MAX_INTEGER, MAX_INTEGER))


def _on_integers(function: Operator, a: Dim, b: Dim = 0) -> StandIn:
    trace = current()
    if any(type(x) is int and abs(x) > MAX_INTEGER for x in (a, b)):
        refuse("an int is too large for 63 bits")
    if function in _COMPARISONS:
        difference, relation = _COMPARISONS[function]
        return as_bool(trace.compare(difference(a, b), relation))
    if function is operator.pow:
        return _power(a, b)
    if function in (operator.lshift, operator.rshift):
        trace.require_not_negative(b)
        scale = dim_of(_power(2, b))
        return size_of(_product(a, scale) if function is operator.lshift else a // scale)
    if function in _BITWISE:
        return size_of(_bitwise(function, a, b))
    if function is operator.mul:
        return size_of(_product(a, b))
    if function in (operator.add, operator.sub):
        return size_of(within_limits(function(a, b)))
    if function in _DIVISIONS:
        return size_of(function(a, b))
    if function is operator.abs:
        return size_of(a if bounds(a)[0] >= 0 else maximum(a, -a))
    if function is operator.matmul:
        raise TypeError("ints have no matrix product")
    return size_of({operator.neg: -a, operator.pos: a, operator.invert: -a - 1}[function])


def _product(a: Dim, b: Dim) -> Dim:
    product = a * b
    if max(map(abs, bounds(product))) <= MAX_INTEGER:
        return product
    require(abs(lift(a, float) * lift(b, float)) < float(MAX_INTEGER // 2))
    return current().dim_in(node("Mul", lift(a), lift(b)).value, -MAX_INTEGER, MAX_INTEGER)


def _power(base: Dim, exponent: Dim) -> StandIn:
    trace = current()
    if bounds(exponent)[1] < 0:
        return _on_floats(operator.pow, (size_of(base), size_of(exponent)), float)
    if isinstance(base, int) and isinstance(exponent, int) and exponent < 64:
        return base**exponent
    if isinstance(exponent, int) and exponent <= _MAX_UNROLLED_POWER:
        result: Dim = 1
        for _ in range(exponent):
            result = _product(result, base)
        return size_of(result)
    trace.require_not_negative(exponent)
    require(abs(np.power(lift(base, float), lift(exponent, float))) < float(MAX_INTEGER // 2))
    low = 1 if bounds(base)[0] > 0 else -MAX_INTEGER
    return size_of(trace.dim_in((lift(base) ** lift(exponent)).value, low, MAX_INTEGER))


def _bitwise(function: Operator, a: Dim, b: Dim) -> Dim:
    result = UFUNCS[function](lift(a), lift(b)).value
    ceilings = [high for low, high in map(bounds, (a, b)) if low >= 0]
    if function is operator.and_ and ceilings:
        return current().dim_in(result, 0, min(*ceilings, MAX_INTEGER))
    if len(ceilings) == 2:
        return current().dim_in(result, 0, min(2 ** max(ceilings).bit_length() - 1, MAX_INTEGER))
    return within_limits(current().dim_in(result))


def _on_floats(function: Operator, operands: tuple[StandIn, ...], kind: type) -> StandIn:
    function(*(python_type(x)(1) for x in operands))  # raises the TypeError, if there is one
    if function in _COMPARISONS:
        for operand in operands:
            if python_type(operand) is int:
                within_limits(dim_of(operand), -MAX_EXACT, MAX_EXACT)
    scalars = [lift(x, kind) for x in operands]
    if function in _DIVISIONS:
        require(scalars[1] != 0)
    result = UFUNCS[function](*scalars)
    if function is operator.pow or (function is operator.abs and kind is complex):
        require(np.isfinite(result))
    return as_python(result)
