"""The primitives that pointwise formulas are written in.

Each computes with NumPy when it is given arrays, and builds a Term when it is given Terms, so one
formula is both an op's reference and the source of its kernels. Python's operators serve for
`+ - *`, the comparisons and `& | ^ ~`. A Python number takes the dtype of the other arguments.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ms_dispatch.errors import KernelError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

#: An array, a Term or a Python number.
Element: TypeAlias = Any

BOOL = np.dtype(np.bool_)
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_serials = itertools.count()
_is_per_row = attrgetter("per_row")


class Term:
    """One element of a computation: an "input", a "literal", or a primitive of other Terms."""

    __slots__ = ("arguments", "dtype", "operation", "per_row", "serial", "value")
    # Makes NumPy's scalars hand arithmetic over to the reflected operators.
    __array_ufunc__ = None

    def __init__(
        self, operation: str, dtype: np.dtype[Any], arguments: tuple[Term, ...] = ()
    ) -> None:
        self.operation, self.dtype, self.arguments = operation, dtype, arguments
        #: A literal's NumPy scalar.
        self.value: Any = None
        #: Whether it is the same along the last axis, and so is computed once for each row.
        self.per_row: bool = any(map(_is_per_row, arguments))
        self.serial = next(_serials)

    def __add__(self, other: Element) -> Term:
        return _trace("add", self, other)

    def __radd__(self, other: Element) -> Term:
        return _trace("add", other, self)

    def __sub__(self, other: Element) -> Term:
        return _trace("subtract", self, other)

    def __rsub__(self, other: Element) -> Term:
        return _trace("subtract", other, self)

    def __mul__(self, other: Element) -> Term:
        return _trace("multiply", self, other)

    def __rmul__(self, other: Element) -> Term:
        return _trace("multiply", other, self)

    def __neg__(self) -> Term:
        return _trace("negative", self)

    def __abs__(self) -> Term:
        return _trace("absolute", self)

    def __and__(self, other: Element) -> Term:
        return _trace("and", self, other)

    def __or__(self, other: Element) -> Term:
        return _trace("or", self, other)

    def __xor__(self, other: Element) -> Term:
        return _trace("xor", self, other)

    def __invert__(self) -> Term:
        return _trace("xor", self, ~self.dtype.type(0))

    def __lt__(self, other: Element) -> Term:
        return _trace("less", self, other)

    def __le__(self, other: Element) -> Term:
        return _trace("less_equal", self, other)

    def __gt__(self, other: Element) -> Term:
        return _trace("less", other, self)

    def __ge__(self, other: Element) -> Term:
        return _trace("less_equal", other, self)

    def __eq__(self, other: Element) -> Term:  # type: ignore[override]
        return _trace("equal", self, other)

    def __ne__(self, other: Element) -> Term:  # type: ignore[override]
        return _trace("not_equal", self, other)

    def __hash__(self) -> int:
        return self.serial

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an element; use `where`")


_ONLY_TERMS = frozenset([Term])


class Expression:
    """What a pointwise kernel computes: a Term for each of its input and output tensors."""

    __slots__ = ("_terms", "inputs", "outputs")

    def __init__(self, inputs: tuple[Term, ...], outputs: tuple[Term, ...]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._terms = self._find_terms()

    def terms(self) -> tuple[Term, ...]:
        """Every Term that the outputs depend on, each after its arguments."""
        return self._terms

    @property
    def has_rows(self) -> bool:
        return any(map(_is_per_row, self._terms))

    def _find_terms(self) -> tuple[Term, ...]:
        found = {term.serial: term for term in self.outputs}
        pending = list(self.outputs)
        while pending:
            for argument in pending.pop().arguments:
                if argument.serial not in found:
                    found[argument.serial] = argument
                    pending.append(argument)
        return tuple(map(found.__getitem__, sorted(found)))

    def form(self) -> Hashable:
        """Equal for expressions that differ only in the identity of their Terms."""
        terms = (*self.inputs, *self.terms())
        numbers = {term.serial: at for at, term in enumerate(terms)}
        steps = [
            (
                term.operation,
                term.dtype,
                term.per_row,
                None if term.value is None else term.value.tobytes(),
                *[numbers[argument.serial] for argument in term.arguments],
            )
            for term in terms
        ]
        ends = [numbers[term.serial] for term in (*self.inputs, *self.outputs)]
        return len(self.inputs), tuple(ends), *steps


def variable(dtype: np.dtype[Any], per_row: bool = False) -> Term:
    """A Term for the element of an input."""
    term = Term("input", dtype)
    term.per_row = per_row
    return term


def literal(value: Any, dtype: np.dtype[Any], per_row: bool = False) -> Term:
    term = Term("literal", dtype)
    term.per_row = per_row
    with np.errstate(over="ignore"):
        term.value = dtype.type(value)
    return term


def known(x: Element) -> Any:
    """The one number that `x` holds, or None. Lets a formula specialise on a constant."""
    if isinstance(x, Term):
        return x.value
    return x.flat[0] if x.size == 1 else None


def reduce_rows(operation: str, x: Term) -> Term:
    """The "sum", "mean", "max" or "min" of each row."""
    term = Term(f"row_{operation}", x.dtype, (x,))
    term.per_row = True
    return term


def spread(x: Term) -> Term:
    """A per-row Term at each column of its row."""
    term = Term("spread", x.dtype, (x,))
    term.per_row = False
    return term


def _terms(arguments: Iterable[Element]) -> tuple[Term, ...]:
    dtype = next(x.dtype for x in arguments if isinstance(x, Term))
    return tuple(x if isinstance(x, Term) else literal(x, dtype) for x in arguments)


def _trace(operation: str, *arguments: Element) -> Term:
    terms: Any = arguments if _ONLY_TERMS.issuperset(map(type, arguments)) else _terms(arguments)
    return Term(operation, BOOL if operation in _COMPARISONS else terms[0].dtype, terms)


def _primitive(operation: str, evaluate: Callable[..., Any]) -> Callable[..., Element]:
    def apply(*arguments: Element) -> Element:
        if any(isinstance(argument, Term) for argument in arguments):
            return _trace(operation, *arguments)
        return evaluate(*arguments)

    return apply


def where(condition: Element, if_true: Element, if_false: Element) -> Element:
    if not isinstance(condition, Term):
        return np.where(condition, if_true, if_false)
    choices = _terms((if_true, if_false))
    return Term("where", choices[0].dtype, (condition, *choices))


def cast(x: Element, dtype: DTypeLike) -> Element:
    """`x` as another type. Integers wrap around, and floats are truncated to become integers.

    A float goes through int32, or int64 where that is too narrow, and one that is NaN or out of
    that range counts as its lowest value.
    """
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if isinstance(x, Term):
        if x.operation == "literal":
            with np.errstate(all="ignore"):
                return literal(cast(x.value, dtype), dtype, x.per_row)
        return Term("cast", dtype, (x,))
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    through = np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    x, limit = x.astype(np.float64), 2.0 ** (8 * through.itemsize - 1)
    result = np.where(abs(x) < limit, x, -limit).astype(through).astype(dtype)
    if dtype == np.uint64:
        is_large = (x >= limit) & (x < 2 * limit)
        return np.where(is_large, np.where(is_large, x, 0).astype(dtype), result)
    return result


def _remainder(a: Any, b: Any) -> Any:
    result = np.fmod(a, b)
    if result.dtype.kind in "iu" and result.size and not np.all(b):
        raise KernelError("integer division by zero")
    return result


def _divide(a: Any, b: Any) -> Any:
    dtype: np.dtype[Any] = np.result_type(a, b)
    if dtype.kind not in "iu":
        return a / b
    exact = a - _remainder(a, b)
    if (
        dtype.kind == "i"
        and dtype.itemsize >= 4
        and np.any((a == np.iinfo(dtype.name).min) & (b == -1))
    ):
        raise KernelError("integer division overflows")
    return exact // b


def _power(base: Any, exponent: Any) -> Any:
    if np.result_type(base, exponent).kind != "i":
        return np.power(base, exponent)
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (abs(base) != 1), 0, result)


def _each(function: Callable[[float], float], x: Any) -> Any:
    values = np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size)
    return values.astype(x.dtype).reshape(x.shape)


def _sigmoid(x: Any) -> Any:
    decay = np.exp(-abs(x))
    return np.where(x < 0, decay, 1) / (1 + decay)


def _gelu(x: Any) -> Any:
    return x * 0.5 * _each(math.erfc, x * -math.sqrt(0.5))


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


#: Truncates integers. A zero divisor is an error for them, as is overflow from 32 bits on.
divide = _primitive("divide", _divide)
#: Has the sign of the dividend.
remainder = _primitive("remainder", _remainder)
#: Wraps around for integers, and truncates their negative powers.
power = _primitive("power", _power)
#: These two give NaN if either argument is.
maximum = _primitive("maximum", np.maximum)
minimum = _primitive("minimum", np.minimum)
#: A count that is negative or too large shifts everything out.
shift_left = _primitive("shift_left", np.left_shift)
shift_right = _primitive("shift_right", np.right_shift)
copysign = _primitive("copysign", np.copysign)
floor = _primitive("floor", np.floor)
ceil = _primitive("ceil", np.ceil)
rint = _primitive("rint", np.rint)
sqrt = _primitive("sqrt", np.sqrt)
exp = _primitive("exp", np.exp)
expm1 = _primitive("expm1", np.expm1)
log = _primitive("log", np.log)
log1p = _primitive("log1p", np.log1p)
tanh = _primitive("tanh", np.tanh)
sigmoid = _primitive("sigmoid", _sigmoid)
erf = _primitive("erf", functools.partial(_each, math.erf))
gelu = _primitive("gelu", _gelu)
gelu_tanh = _primitive("gelu_tanh", _gelu_tanh)
sin = _primitive("sin", np.sin)
cos = _primitive("cos", np.cos)
tan = _primitive("tan", np.tan)
asin = _primitive("asin", np.arcsin)
acos = _primitive("acos", np.arccos)
atan = _primitive("atan", np.arctan)
sinh = _primitive("sinh", np.sinh)
cosh = _primitive("cosh", np.cosh)
asinh = _primitive("asinh", np.arcsinh)
acosh = _primitive("acosh", np.arccosh)
atanh = _primitive("atanh", np.arctanh)
log2 = _primitive("log2", np.log2)
log10 = _primitive("log10", np.log10)
exp2 = _primitive("exp2", np.exp2)
cbrt = _primitive("cbrt", np.cbrt)
erfc = _primitive("erfc", functools.partial(_each, math.erfc))
atan2 = _primitive("atan2", np.arctan2)
